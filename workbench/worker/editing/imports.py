"""Find the user's names for the modules that new code needs, and add each missing import.

TensorFlow reads environment variables when it is imported. So a new import must not come before
the user's changes to `os.environ`.
"""

import ast
import re
from collections.abc import Iterator

from workbench.capture.loops.syntax import (
    FUNCTIONS,
    Place,
    is_call_of,
    start_of,
    statements_before,
)
from workbench.capture.reading import find_all
from workbench.worker.editing.changes import Rank
from workbench.worker.editing.scopes import bound_name, run_at_once
from workbench.worker.editing.source import At, NewCode, Source, nodes_of

# The names that our own code has for modules.
USUAL_NAMES = {
    "tf": "tensorflow",
    "np": "numpy",
    "keras": "keras",
    "os": "os",
    "functools": "functools",
    "loky": "loky",
    "workbench": "workbench",
}
# TensorFlow, Keras, and the libraries that are built on them, such as `keras_cv`.
_TENSORFLOW = re.compile(r"(tensorflow|keras|tf_keras)(_\w+)?(\.|$)")


class Imports:
    def __init__(self, cells: list[Source]) -> None:
        """`cells` are the sources that share their global names, in the order in which they run."""
        self._cells = cells
        self._needed: dict[tuple[Source, str], str] = {}  # the import that would bind each name
        # The statements next to which an import of each name was added.
        self._added: set[tuple[ast.stmt, str]] = set()

    def name_of(self, module: str, source: Source) -> str:
        """Return a name that means this module in `source`, and nothing else there."""
        nodes = list(nodes_of(self._sharing_names_with(source)))
        own = [at for at in nodes if _module_of(at) == module]
        taken = {bound_name(at.node) for at in nodes if at not in own}
        names = [bound_name(at.node) for at in own]
        names += [name for name, usual in USUAL_NAMES.items() if usual == module]
        name = next((name for name in names if name not in taken), module)
        while name in taken:
            name += "_"

        statement = f"import {module}" if name == module else f"import {module} as {name}"
        for at in own:
            if bound_name(at.node) == name and isinstance(at.parent, ast.ImportFrom):
                statement = f"from tensorflow import {ast.unparse(at.node)}"
        self._needed[source, name] = statement
        return name

    def is_safe_before(self, source: Source, node: ast.AST) -> bool:
        """Return whether an import there would find the environment as the user's imports do."""
        before = statements_before(source.scopes.places(node)) + self._in_earlier_cells(source)
        if any(map(imports_tensorflow, before)):
            return True
        done = {part for statement in before for part in run_at_once(statement)}
        everything = nodes_of(self._sharing_names_with(source))
        return all(part in done for _, part in everything if _changes_environment(part))

    def write(self) -> None:
        """Add the missing imports. Call this after all other edits."""
        # An import in one cell serves the later ones.
        order = {cell: index for index, cell in enumerate(self._cells)}
        for source, name in sorted(self._needed, key=lambda key: order.get(key[0], -1)):
            uses = [new for new in source.new_code if re.search(rf"(?<![\w.]){name}\.", new.code)]
            for use in sorted(uses, key=lambda use: (start_of(use.node), use.is_after)):
                places = _places_in_scope(source, use, name)
                if not self._is_bound(source, name, use, places):
                    self._add(source, name, use, places)

    def _sharing_names_with(self, source: Source) -> list[Source]:
        return self._cells if source in self._cells else [source]

    def _in_earlier_cells(self, source: Source) -> list[ast.stmt]:
        cells = self._sharing_names_with(source)
        return [statement for cell in cells[: cells.index(source)] for statement in cell.tree.body]

    def _is_bound(self, source: Source, name: str, use: NewCode, places: list[Place]) -> bool:
        """Return whether the name is imported by the time that the new code runs."""
        around = [place.statement for place in places]
        before = statements_before(places)
        if use.is_after:
            before.append(around[-1])
        is_global = places[0].block is source.tree.body
        if is_global:
            before += self._in_earlier_cells(source)
        if any(_surely_imports(statement, name) for statement in before):
            return True
        if any((statement, name) in self._added for statement in before + around):
            return True
        # A function that reads the name already may be defined above the import.
        scope = source.scopes.scope_of(around[-1])
        is_read = any(node.id == name for node in find_all(ast.Name, scope))
        return is_global and isinstance(scope, FUNCTIONS) and is_read

    def _add(self, source: Source, name: str, use: NewCode, places: list[Place]) -> None:
        """Import as far out as is safe, after the earlier imports and environment variables."""
        safe = [place for place in places if self.is_safe_before(source, place.statement)]
        place = safe[0] if safe else places[-1]
        must_follow = []
        if safe:
            must_follow = [
                each for each in place.earlier if _imports(each) or sets_environment(each)
            ]
        if use.is_after and place is places[-1]:
            must_follow.append(place.statement)
        lines = [self._needed[source, name]]
        if must_follow:
            source.insert_after(must_follow[-1], lines, Rank.IMPORT)
            self._added.add((must_follow[-1], name))
        else:
            source.insert_before(place.statement, lines, Rank.IMPORT)
            self._added.add((place.statement, name))


def _places_in_scope(source: Source, use: NewCode, name: str) -> list[Place]:
    """Return the statements around a use, within the innermost function that binds the name."""
    places = source.scopes.places(use.node)
    first = 0
    for depth, (statement, _) in enumerate(places[:-1], start=1):
        if isinstance(statement, FUNCTIONS) and source.scopes.bound_in(statement, name):
            first = depth
    return places[first:]


def _module_of(at: At) -> str | None:
    """Return the module that a node binds a name to, if it is a part of an import."""
    alias = at.node
    if not isinstance(alias, ast.alias):
        return None
    if isinstance(at.parent, ast.ImportFrom):
        return "keras" if (at.parent.module, alias.name) == ("tensorflow", "keras") else None
    if not alias.asname:
        return bound_name(alias)
    return "keras" if alias.name == "tensorflow.keras" else alias.name


def _imports(statement: ast.stmt) -> bool:
    return any(imported_modules(statement))


def _surely_imports(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.Try | ast.With):
        return any(_surely_imports(inner, name) for inner in statement.body)
    is_import = isinstance(statement, ast.Import | ast.ImportFrom)
    return is_import and name in map(bound_name, ast.iter_child_nodes(statement))


def imported_modules(statement: ast.AST) -> Iterator[str]:
    """Yield the names of what a statement may import: `a` and `a.b` for `from a import b`."""
    for node in run_at_once(statement):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or ""
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_tensorflow(statement: ast.AST) -> bool:
    return any(map(_TENSORFLOW.match, imported_modules(statement)))


def sets_environment(statement: ast.AST) -> bool:
    return any(map(_changes_environment, run_at_once(statement)))


def _changes_environment(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return not isinstance(node.ctx, ast.Load) and ast.unparse(node.value).endswith("environ")
    if is_call_of(node, "run_line_magic") and node.args:
        return ast.unparse(node.args[0]) in {"'env'", "'set_env'"}
    if is_call_of(node, "update", "setdefault", "pop"):
        owner, _, _ = ast.unparse(node.func).rpartition(".")
        return owner.endswith("environ")
    return is_call_of(node, "putenv", "load_dotenv")
