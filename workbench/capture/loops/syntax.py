"""Questions about Python's syntax trees that loops raise."""

import ast
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from workbench.capture.origins import definition, in_its_cell, source_text
from workbench.capture.reading import argument, callee, end_of

_BLOCKS = ("body", "orelse", "finalbody")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_INNER_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_BARS = frozenset({"tqdm", "tqdm_notebook", "track"})


class Place(NamedTuple):
    statement: ast.stmt
    block: list[ast.stmt]  # which holds it

    @property
    def later(self) -> list[ast.stmt]:
        return self.block[self.block.index(self.statement) + 1 :]


@functools.lru_cache(maxsize=32)
def parsed(text: str) -> ast.Module:
    return ast.parse(text)


def tree_of(file: str) -> ast.Module:
    return parsed(source_text(file))


def syntax_of(function: Any) -> list[ast.AST]:
    """Return the definition of a function.

    Lambdas that share a line cannot be told apart, so all are returned.
    """
    code = in_its_cell(function.__code__)
    try:
        tree = tree_of(code.co_filename)
    except SyntaxError:  # a cell with magics
        return []
    return _definitions(tree).get((code.co_firstlineno, code.co_name == "<lambda>"), [])


@functools.lru_cache(maxsize=32)
def _definitions(tree: ast.Module) -> dict[tuple[int, bool], list[ast.AST]]:
    """Return a file's functions by their first line, as Python counts it, and by whether they are lambdas."""
    found: dict[tuple[int, bool], list[ast.AST]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda | ast.FunctionDef):
            line = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            found.setdefault((line, isinstance(node, ast.Lambda)), []).append(node)
    return found


def blocks_of(statement: ast.AST) -> Iterator[list[ast.stmt]]:
    for owner in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield from (
            block for name in _BLOCKS if isinstance(block := getattr(owner, name, None), list)
        )


def places_around(tree: ast.AST, line: int, end: tuple[int, int] = (0, 0)) -> list[Place]:
    """The statements that hold a line, outermost first, from the innermost function's body on.

    `end` is that of an expression, and tells statements apart that share the line.
    """
    for block in blocks_of(tree):
        for statement in block:
            if statement.lineno <= line and end_of(statement) >= max(end, (line, 0)):
                inner = places_around(statement, line, end)
                is_inner_scope = bool(inner) and (
                    isinstance(statement, _SCOPES) or inner[0].block not in [*blocks_of(statement)]
                )
                return inner if is_inner_scope else [Place(statement, block), *inner]
    return []


def loops_among(places: Iterable[Place]) -> list[ast.For | ast.While]:
    return [place.statement for place in places if isinstance(place.statement, ast.For | ast.While)]


def function_def(function: Any) -> ast.FunctionDef | None:
    if not (where := definition(function)):
        return None
    return def_at(tree_of(where[0]), where[1])


def def_at(tree: ast.AST, line: int) -> ast.FunctionDef | None:
    """`line` is the function's first, as Python counts: that of its first decorator."""
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return next(
        (
            node
            for node in functions
            if min([node.lineno, *(d.lineno for d in node.decorator_list)]) == line
        ),
        None,
    )


def ending_at(tree: ast.AST, end: tuple[int, int]) -> ast.expr | None:
    """The outermost expression that can take a method, among those that end there."""
    kinds = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)
    return next(
        (node for node in ast.walk(tree) if isinstance(node, kinds) and end_of(node) == end), None
    )


def start_of(node: ast.stmt) -> tuple[int, int]:
    return node.lineno, node.col_offset


class Header(NamedTuple):
    """`for index, batch in enumerate(tqdm(data), start)`"""

    data: ast.expr
    batch: ast.expr
    number: ast.expr | None = None
    start: ast.expr | None = None


def header_of(loop: ast.For) -> Header | None:
    found = Header(loop.iter, loop.target)
    while isinstance(call := found.data, ast.Call) and call.args:
        if callee(call) in _BARS:
            found = found._replace(data=call.args[0])
        elif getattr(call.func, "id", "") != "enumerate":
            break
        elif (
            isinstance(pair := found.batch, ast.Tuple)
            and len(pair.elts) == 2
            and found.number is None
        ):
            found = Header(call.args[0], pair.elts[1], pair.elts[0], argument(call, "start", 1))
        else:
            return None
    return found


def _names(node: ast.AST, context: type) -> list[str]:
    if isinstance(node, _INNER_SCOPES + _SCOPES):
        parts = list(ast.walk(node))
        own = {part.arg for part in parts if isinstance(part, ast.arg)}
        own |= {
            part.id
            for part in parts
            if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
        }
        read = [part.id for part in parts if isinstance(part, ast.Name) and part.id not in own]
        return read if context is ast.Load else [node.name] if isinstance(node, _SCOPES) else []
    if isinstance(node, ast.Name):
        return [node.id] if isinstance(node.ctx, context) else []
    if isinstance(node, ast.alias):
        return [(node.asname or node.name).partition(".")[0]] if context is ast.Store else []
    inner = [name for child in ast.iter_child_nodes(node) for name in _names(child, context)]
    is_updated = (
        isinstance(node, ast.AugAssign)
        and isinstance(node.target, ast.Name)
        and context is ast.Load
    )
    return [node.target.id, *inner] if is_updated else inner  # type: ignore[attr-defined]


def stored(nodes: Iterable[ast.AST]) -> list[str]:
    return list(dict.fromkeys(name for node in nodes for name in _names(node, ast.Store)))


def loaded(nodes: Iterable[ast.AST]) -> list[str]:
    return list(dict.fromkeys(name for node in nodes for name in _names(node, ast.Load)))


def read_first(statements: Sequence[ast.stmt], written: Iterable[str] = ()) -> list[str]:
    """The variables whose earlier values these statements may read."""
    known, found = set(written), list[str]()

    def run(block: Sequence[ast.stmt], known: set[str]) -> None:
        for statement in block:
            blocks = [] if isinstance(statement, _SCOPES) else list(blocks_of(statement))
            own = [
                child
                for child in ast.iter_child_nodes(statement)
                if isinstance(child, ast.expr | ast.withitem)
            ]
            head = own if blocks else [statement]
            found.extend(name for name in loaded(head) if name not in known)
            is_certain = not blocks or isinstance(statement, ast.With)
            known |= set(stored(head)) if is_certain else set()
            after = [known if is_certain else known | set(stored(head)) for _ in blocks]
            for inner, state in zip(blocks, after, strict=True):
                run(inner, state)
            known |= after[0] & after[1] if isinstance(statement, ast.If) else set()

    run(statements, known)
    return list(dict.fromkeys(found))


def call_text(function: str, arguments: Sequence[str], results: Sequence[str]) -> str:
    return f"{', '.join(results)}{' = ' if results else ''}{function}({', '.join(arguments)})"
