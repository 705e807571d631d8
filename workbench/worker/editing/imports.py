"""`Imports`: the user's names for the modules that new code needs, and a safe place for each import that is missing."""

import ast
import re
from collections.abc import Iterable

from workbench.capture.loops.syntax import Place
from workbench.capture.reading import callee
from workbench.worker.editing.changes import Rank
from workbench.worker.editing.scopes import FUNCTIONS, bound_name, earlier, run_at_once
from workbench.worker.editing.source import NewCode, Source

USUAL_NAMES = {"tf": "tensorflow", "np": "numpy"} | {
    m: m for m in ("keras", "os", "functools", "loky", "workbench")
}
# With the libraries that are built on it.
_TENSORFLOW = re.compile(r"(tensorflow|keras|tf_keras)(_\w+)?(\.|$)")


class Imports:
    def __init__(self, shared: list[Source]) -> None:
        """`shared` are the sources with common names, in the order in which they ran."""
        self._shared = shared
        self._needed: dict[tuple[Source, str], str] = {}  # the statement that would bind each name
        self._added: list[tuple[Source, str, Place]] = []  # each is bound from that statement on

    def name_of(self, module: str, source: Source) -> str:
        """Return a name that means this module in `source`, and nothing else there."""
        sources = self._shared if source in self._shared else [source]
        own = [
            (other, node)
            for other in sources
            for node in other.nodes
            if isinstance(node, ast.alias)
        ]
        names = [bound_name(node) or "" for other, node in own if _module_of(other, node) == module]
        names += [name for name, usual in USUAL_NAMES.items() if usual == module]
        names += [module + "_" * count for count in range(10)]
        name = next(
            name for name in names if all(_only_means(other, name, module) for other in sources)
        )
        statement = f"import {module}" if name == module else f"import {module} as {name}"
        for other, node in own:
            if bound_name(node) == name and isinstance(other.scopes.parents[node], ast.ImportFrom):
                statement = f"from tensorflow import {ast.unparse(node)}"
        self._needed[source, name] = statement
        return name

    def is_safe_before(self, source: Source, statement: ast.AST) -> bool:
        """Whether an import there would find the environment variables as the user's own imports do."""
        before = [other for place in source.scopes.places(statement) for other in earlier(place)]
        before += [other for cell in self._before(source) for other in cell.tree.body]
        if any(map(imports_tensorflow, before)):
            return True
        passed = {node for other in before for node in run_at_once(other)}
        sources = self._shared if source in self._shared else [source]
        return not any(
            _is_environment_change(node)
            for other in sources
            for node in other.nodes
            if node not in passed
        )

    def write(self) -> None:
        """Call this after all other edits."""
        order = {source: index for index, source in enumerate(self._shared)}
        for (source, name), statement in sorted(
            self._needed.items(), key=lambda item: order.get(item[0][0], -1)
        ):
            uses = [new for new in source.new_code if re.search(rf"(?<![\w.]){name}\.", new.code)]
            for use in sorted(
                uses, key=lambda use: (use.node.lineno, use.node.col_offset, use.is_after)
            ):
                places = _places_of(source, use, name)
                if not self._is_bound(source, name, use, places):
                    self._add(source, name, statement, use, places)

    def _before(self, source: Source) -> list[Source]:
        return self._shared[: self._shared.index(source)] if source in self._shared else []

    def _is_bound(self, source: Source, name: str, use: NewCode, places: list[Place]) -> bool:
        before = [other for place in places for other in earlier(place)]
        if use.is_after:
            before.append(places[-1].statement)
        is_local = places[0].block is not source.tree.body
        cells = [] if is_local else self._before(source)
        before += [other for cell in cells for other in cell.tree.body]
        if any(_surely_binds(other, name) for other in before):
            return True
        for other, added_name, place in self._added:
            is_shared = other in cells and place.block is other.tree.body
            if added_name == name and (
                is_shared or place.statement in [*before, *(p.statement for p in places)]
            ):
                return True
        # A function that reads the name already may be defined above the import.
        scope = source.scopes.scope_of(places[-1].statement)
        is_read = any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(scope))
        return isinstance(scope, FUNCTIONS) and is_read and not is_local

    def _add(
        self, source: Source, name: str, statement: str, use: NewCode, places: list[Place]
    ) -> None:
        """Import as far out as is safe, after the imports and environment variables that come before."""
        safe = [place for place in places if self.is_safe_before(source, place.statement)]
        place = safe[0] if safe else places[-1]
        anchors = [
            other
            for other in earlier(place)
            if safe and (_is_import(other) or sets_environment(other))
        ]
        if use.is_after and place is places[-1]:
            anchors.append(place.statement)
        if anchors:
            source.insert_after(anchors[-1], [statement], Rank.IMPORT)
            place = Place(anchors[-1], place.block)
        else:
            source.insert_before(place.statement, [statement], Rank.IMPORT)
        self._added.append((source, name, place))


def _places_of(source: Source, use: NewCode, name: str) -> list[Place]:
    """Return the statements around a use, from the scope on in which the name is a variable."""
    places = source.scopes.places(use.node)
    functions = [
        at
        for at, place in enumerate(places[:-1])
        if isinstance(place.statement, FUNCTIONS) and source.scopes.bound_in(place.statement, name)
    ]
    return places[max(functions, default=-1) + 1 :]


def _module_of(source: Source, alias: ast.alias) -> str | None:
    """Return the module that an import binds a name to."""
    statement = source.scopes.parents[alias]
    if isinstance(statement, ast.ImportFrom):
        return "keras" if (statement.module, alias.name) == ("tensorflow", "keras") else None
    if not alias.asname:
        return alias.name.partition(".")[0]
    return "keras" if alias.name == "tensorflow.keras" else alias.name


def _only_means(source: Source, name: str, module: str) -> bool:
    bindings = source.scopes.all_bindings(name)
    return all(
        isinstance(node, ast.alias) and _module_of(source, node) == module for node in bindings
    )


def _is_import(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.alias) for node in run_at_once(statement))


def _surely_binds(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.Try | ast.With):
        return any(_surely_binds(inner, name) for inner in statement.body)
    return isinstance(statement, ast.Import | ast.ImportFrom) and name in map(
        bound_name, statement.names
    )


def imported_modules(statement: ast.AST) -> Iterable[str]:
    for node in run_at_once(statement):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or ""
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_tensorflow(statement: ast.AST) -> bool:
    return any(map(_TENSORFLOW.match, imported_modules(statement)))


def sets_environment(statement: ast.AST) -> bool:
    return any(map(_is_environment_change, run_at_once(statement)))


def _is_environment_change(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return not isinstance(node.ctx, ast.Load) and ast.unparse(node.value).endswith("environ")
    if not isinstance(node, ast.Call):
        return False
    if callee(node) == "run_line_magic":
        return bool(node.args) and ast.unparse(node.args[0]) in {"'env'", "'set_env'"}
    if callee(node) in {"update", "setdefault", "pop"}:
        return ast.unparse(node.func).endswith(f"environ.{callee(node)}")
    return callee(node) in {"putenv", "load_dotenv"}
