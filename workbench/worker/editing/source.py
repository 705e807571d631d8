"""`Source`: one file or cell, and edits to it that leave every other byte alone."""

import ast
import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from workbench.capture.loops.syntax import calls_in, start_of
from workbench.capture.origins import Site, place
from workbench.capture.reading import argument, callee, end_of, find_all
from workbench.worker.editing.changes import Changes, Insertion, Rank, Span
from workbench.worker.editing.scopes import Scopes

if TYPE_CHECKING:
    from workbench.worker.editing.concrete.tree import ConcreteTree


class At(NamedTuple):
    """A node, and the source that has it."""

    source: "Source"
    node: ast.AST

    @property
    def parent(self) -> ast.AST:
        return self.source.scopes.parents[self.node]

    @property
    def scope(self) -> ast.AST:
        return self.source.scopes.scope_of(self.node)

    @property
    def always_runs(self) -> bool:
        return self.source.scopes.always_runs(self.node)

    @property
    def place(self) -> str:
        """Its file and line, for a message."""
        return place(self.source.file, start_of(self.node)[0])


class Call(NamedTuple):
    """A call, and the source that has it."""

    source: "Source"
    node: ast.Call

    @property
    def name(self) -> str:
        return callee(self.node)

    @property
    def receiver(self) -> ast.expr | None:
        """The object whose method it calls: `model` in `model.fit(x)`."""
        function = self.node.func
        return function.value if isinstance(function, ast.Attribute) else None

    def argument(self, name: str, position: int | None = None) -> ast.expr | None:
        return argument(self.node, name, position)

    def set_argument(self, name: str, position: int | None, value: str, was: object = None) -> None:
        self.source.set_argument(self.node, name, position, value, was)


class Setting(NamedTuple):
    """A value that a call is to get. `settings.py` decides where it is written."""

    call: Call
    name: str
    position: int | None
    value: str
    was: object  # what the call got when it ran; None if it got nothing, or that is not known


class NewCode(NamedTuple):
    """Code that an edit adds. `imports.py` looks in it for the modules that it needs."""

    code: str
    node: ast.expr | ast.stmt  # in whose place, or before which, it runs
    is_after: bool = False


class Source:
    """Records edits, and carries them out only when text is asked for.

    Nodes of Python's own tree name the places to edit, since capture and the findings know those.
    """

    def __init__(self, file: str, text: str) -> None:
        self.file = file
        self.original = text
        self.tree = ast.parse(text)
        self.settings: dict[tuple[ast.Call, str], Setting] = {}  # by call and argument
        self.new_code: list[NewCode] = []
        self._changes = Changes()

    @functools.cached_property
    def _concrete(self) -> "ConcreteTree":
        # Importing LibCST takes 0.4 s, which a worker that only measures must not pay.
        from workbench.worker.editing.concrete.tree import ConcreteTree

        return ConcreteTree(self.file, self.original, self.tree)

    @functools.cached_property
    def scopes(self) -> Scopes:
        return Scopes(self.tree)

    @functools.cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.tree))

    @functools.cached_property
    def names(self) -> set[str]:
        """Every name that it uses or defines."""
        names = {parameter.arg for parameter in find_all(ast.arg, self.tree)}
        for field in ("id", "name", "asname"):
            names.update(getattr(node, field, "") for node in self.nodes)
        return set(filter(None, names))

    def calls(self) -> list[ast.Call]:
        return calls_in(self.tree)

    def call_at(self, site: Site) -> ast.Call | None:
        return next((call for call in self.calls() if end_of(call) == site.end), None)

    def statements_around(self, position: tuple[int, int]) -> list[ast.stmt]:
        """Return the statements that contain a line and column, outermost first."""
        statements = find_all(ast.stmt, self.tree)
        return [node for node in statements if start_of(node) < position <= end_of(node)]

    def text(self, node: ast.expr) -> str:
        """Return the node as the user wrote it, in brackets if it would not be valid alone."""
        return self._concrete.code_of(node, Changes())

    def method_text(self, call: ast.Call) -> str:
        """Return a call of a method from its dot on, as the user wrote it."""
        return self._concrete.code_of_method(call)

    def current(self, node: ast.expr | ast.stmt) -> str:
        """Return an expression or a simple statement with the edits so far."""
        return self._concrete.code_of(node, self._changes)

    def edited(self) -> str:
        return self._concrete.code(self._changes) if self._changes else self.original

    def replace(self, node: ast.expr, code: str) -> None:
        """Replace the node, and with it the edits so far that `current` shows."""
        if isinstance(node, ast.Tuple) and self._touches_a_keyword(node):
            code = f"({code})"
        change = self._changes.expressions[node]
        change.replacement = self._noted(code, node)
        change.surroundings.clear()

    def _touches_a_keyword(self, node: ast.expr) -> bool:
        """Return whether no space parts it from a keyword, as in `for(a, b)in rows`."""
        lines = self.original.encode().splitlines()
        last_line, end = end_of(node)
        before = lines[node.lineno - 1][: node.col_offset]
        after = lines[last_line - 1][end:]
        return before[-1:].isalpha() or after[:1].isalpha()

    def append(self, node: ast.expr, code: str) -> None:
        """Add calls of methods, or an index, to an expression."""
        self.surround(node, "", code)

    def surround(self, node: ast.expr, before: str, after: str) -> None:
        surroundings = self._changes.expressions[node].surroundings
        if (before, after) not in surroundings:  # a helper's line can make several stages
            surroundings.append((self._noted(before, node), self._noted(after, node)))

    def remove_method(self, call: ast.Call) -> None:
        """Turn `rows.cache()` into `rows`."""
        self._changes.expressions[call].is_method_removed = True

    def set_argument(
        self, call: ast.Call, name: str, position: int | None, value: str, was: object = None
    ) -> None:
        """Have the call get this value.

        If the call takes it from a name, the name's definition may change instead.
        """
        self.forget_setting(call, name)
        self.settings[call, name] = Setting(Call(self, call), name, position, value, was)

    def forget_setting(self, call: ast.Call, name: str) -> None:
        self.settings.pop((call, name), None)
        if call in self._changes.expressions:
            self._changes.expressions[call].added_arguments.pop(name, None)

    def add_argument(self, call: ast.Call, name: str, code: str) -> None:
        self._changes.expressions[call].added_arguments[name] = self._noted(code, call)

    def add_first_argument(self, call: ast.Call, code: str) -> None:
        self._changes.expressions[call].first_arguments.append(self._noted(code, call))

    def rewrite_argument(self, call: ast.Call, value: ast.expr, codes: list[str]) -> None:
        """Replace the argument that has this value, and its keyword, by any number of others."""
        self._noted(", ".join(codes), call)
        self._changes.expressions[call].rewritten_arguments[value] = codes

    def merge_key(self, options: ast.expr, name: str, code: str) -> None:
        """Override one key of `**options`, for this call only."""
        self._changes.expressions[options].merged_keys[name] = self._noted(code, options)

    def insert_before(
        self, statement: ast.stmt, lines: list[str], rank: Rank = Rank.ORDINARY
    ) -> None:
        """Insert whole statements. They get the indentation of their new place."""
        code = self._noted("\n".join(lines), statement)
        self._changes.statements[statement].before.append(Insertion(code, rank))

    def insert_after(
        self, statement: ast.stmt, lines: list[str], rank: Rank = Rank.ORDINARY
    ) -> None:
        code = "\n".join(lines)
        self.new_code.append(NewCode(code, statement, is_after=True))
        self._changes.statements[statement].after.append(Insertion(code, rank))

    def decorate(self, function: ast.FunctionDef, decorator: str) -> None:
        decorators = self._changes.statements[function].decorators
        if decorator not in decorators:  # a loop can call one step twice
            decorators.append(self._noted(decorator, function))

    def replace_block(self, first: ast.stmt, last: ast.stmt, code: str) -> None:
        """Replace these statements of one block, and those between them."""
        self._changes.statements[first].replacement = Span(last, self._noted(code, first))

    def remove(self, statement: ast.stmt) -> None:
        """Remove a statement, and keep its comments."""
        self.replace_block(statement, statement, "")

    def move_into_function(
        self, block: list[ast.stmt], function: list[str], before: ast.stmt, call: str
    ) -> None:
        """Define `function` before an enclosing statement.

        Its body begins with `block`, whose place `call` takes.
        """
        self.replace_block(block[0], block[-1], call)
        self._changes.statements[block[0]].is_moved = True
        code = self._noted("\n".join(function), before)
        self._changes.statements[before].before.append(Insertion(code, body_from=block[0]))

    def wrap(self, first: ast.stmt, last: ast.stmt, header: str) -> None:
        """Put these statements of one block, and those between them, under `header`."""
        self._changes.statements[first].header = Span(last, self._noted(header, first))

    def _noted(self, code: str, node: ast.expr | ast.stmt) -> str:
        """Add the code to `new_code`, and return it."""
        self.new_code.append(NewCode(code, node))
        return code


def nodes_of(sources: Iterable[Source]) -> Iterator[At]:
    return (At(source, node) for source in sources for node in source.nodes)


def calls_of(sources: Iterable[Source]) -> list[Call]:
    return [Call(source, call) for source in sources for call in source.calls()]
