"""Search Python's syntax trees: for calls, functions and loops, and for the variables they use."""

import ast
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard

from workbench.capture.origins import definition, in_its_cell, source_text
from workbench.capture.reading import argument, callee, end_of, find_all

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
# The expressions that have variables of their own.
INLINE_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_TAKE_A_METHOD = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)

Loop = ast.For | ast.While


def calls_in(*trees: ast.AST) -> list[ast.Call]:
    return find_all(ast.Call, *trees)


def nodes_in(*trees: ast.AST) -> set[ast.AST]:
    return set(find_all(ast.AST, *trees))


def is_call_of(node: ast.AST | None, *names: str) -> TypeGuard[ast.Call]:
    """Return whether the node calls a function or a method with one of these names."""
    return isinstance(node, ast.Call) and callee(node) in names


def starred_arguments(call: ast.Call) -> list[ast.expr]:
    """Return the sequences that follow `*` in a call."""
    return [value.value for value in call.args if isinstance(value, ast.Starred)]


def double_starred_arguments(call: ast.Call) -> list[ast.expr]:
    """Return the dictionaries that follow `**` in a call."""
    return [keyword.value for keyword in call.keywords if not keyword.arg]


def is_stored(node: ast.AST) -> bool:
    """Return whether the node is a target of an assignment."""
    return isinstance(getattr(node, "ctx", None), ast.Store)


def is_compound(statement: ast.AST) -> bool:
    """Return whether the statement has a block, as `if` and `def` do."""
    return hasattr(statement, "body")


def last_name(node: ast.expr) -> str:
    """Return `function` for `tf.function`."""
    return ast.unparse(node).rpartition(".")[2]


def start_of(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def ending_at(tree: ast.AST, end: tuple[int, int]) -> ast.expr | None:
    """Return the outermost expression that ends there, and that a method can be appended to."""
    for node in ast.walk(tree):
        if isinstance(node, _TAKE_A_METHOD) and end_of(node) == end:
            return node
    return None


@functools.lru_cache(maxsize=32)
def parsed(text: str) -> ast.Module:
    return ast.parse(text)


def tree_of(file: str) -> ast.Module:
    return parsed(source_text(file))


@functools.lru_cache(maxsize=32)
def _functions(tree: ast.AST) -> dict[tuple[int, bool], list[Any]]:
    """Return a file's functions by their first line, and by whether they are lambdas."""
    found: dict[tuple[int, bool], list[Any]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda | ast.FunctionDef):
            first = min([node, *getattr(node, "decorator_list", [])], key=start_of)
            found.setdefault((first.lineno, isinstance(node, ast.Lambda)), []).append(node)
    return found


def def_at(tree: ast.AST, line: int) -> ast.FunctionDef | None:
    """Return the `def` that starts on a line. As Python counts, it starts with its decorators."""
    return next(iter(_functions(tree).get((line, False), [])), None)


def function_def(function: Any) -> ast.FunctionDef | None:
    """Return the `def` of what a callable of the user's runs."""
    where = definition(function)
    return def_at(tree_of(where[0]), where[1]) if where else None


def syntax_of(function: Any) -> list[ast.AST]:
    """Return the definition of a function.

    Lambdas that share a line cannot be told apart, so all are returned.
    """
    code = in_its_cell(function.__code__)
    try:
        tree = tree_of(code.co_filename)
    except SyntaxError:  # a cell with magics
        return []
    return _functions(tree).get((code.co_firstlineno, code.co_name == "<lambda>"), [])


class Place(NamedTuple):
    """A statement, and the block that holds it."""

    statement: ast.stmt
    block: list[ast.stmt]

    @property
    def earlier(self) -> list[ast.stmt]:
        return self.block[: self.block.index(self.statement)]

    @property
    def later(self) -> list[ast.stmt]:
        return self.block[self.block.index(self.statement) + 1 :]


def statements_before(places: Iterable[Place]) -> list[ast.stmt]:
    return [statement for place in places for statement in place.earlier]


def blocks_of(statement: ast.AST) -> Iterator[list[ast.stmt]]:
    """Yield the statement's own blocks, including those of `else`, `except` and `case`."""
    for owner in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        for name in ("body", "orelse", "finalbody"):
            block = getattr(owner, name, None)
            if isinstance(block, list):
                yield block


def places_around(tree: ast.AST, line: int, end: tuple[int, int] = (0, 0)) -> list[Place]:
    """Return the statements that hold a line, outermost first, within the innermost function.

    `end` is that of an expression, and tells statements apart that share the line.
    """
    for block in blocks_of(tree):
        for statement in block:
            if statement.lineno > line or end_of(statement) < max(end, (line, 0)):
                continue
            inner = places_around(statement, line, end)
            is_own_scope = isinstance(statement, DEFINITIONS)
            # The second test finds a function further within.
            if inner and (is_own_scope or inner[0].block not in blocks_of(statement)):
                return inner
            return [Place(statement, block), *inner]
    return []


def loops_among(places: Iterable[Place]) -> list[Loop]:
    return [place.statement for place in places if isinstance(place.statement, Loop)]


class Header(NamedTuple):
    """The parts of `for number, batch in enumerate(tqdm(data), start)`."""

    data: ast.expr
    batch: ast.expr
    number: ast.expr | None = None
    start: ast.expr | None = None


def header_of(loop: Loop) -> Header | None:
    """Return the parts of a `for`. None for a `while`, or if a batch has no variable of its own."""
    if isinstance(loop, ast.While):
        return None
    header = Header(loop.iter, loop.target)
    while isinstance(header.data, ast.Call) and header.data.args:
        call = header.data
        target = header.batch
        if callee(call) in {"tqdm", "tqdm_notebook", "track"}:  # progress bars
            header = header._replace(data=call.args[0])
        elif ast.unparse(call.func) != "enumerate":
            break
        elif isinstance(target, ast.Tuple) and len(target.elts) == 2 and not header.number:
            number, batch = target.elts
            header = Header(call.args[0], batch, number, argument(call, "start", 1))
        else:
            return None
    return header


def stored(nodes: Iterable[ast.AST]) -> list[str]:
    """Return the variables that these nodes set, in order."""
    found = []
    for node in nodes:
        if isinstance(node, DEFINITIONS):
            found.append(node.name)
        elif isinstance(node, ast.alias):
            found.append(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Name) and is_stored(node):
            found.append(node.id)
        elif not isinstance(node, INLINE_SCOPES):
            found += stored(ast.iter_child_nodes(node))
    return list(dict.fromkeys(found))


def loaded(nodes: Iterable[ast.AST]) -> list[str]:
    """Return the variables that these nodes read, in order."""
    found = []
    for node in nodes:
        if isinstance(node, INLINE_SCOPES + DEFINITIONS):
            names = find_all(ast.Name, node)
            own = stored(names) + [parameter.arg for parameter in find_all(ast.arg, node)]
            found += [name.id for name in names if name.id not in own]
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            found.append(node.id)
        else:
            if isinstance(node, ast.AugAssign):  # `total += 1` reads `total`
                found += stored([node.target])
            found += loaded(ast.iter_child_nodes(node))
    return list(dict.fromkeys(found))


def read_first(statements: Sequence[ast.stmt], written: Iterable[str] = ()) -> list[str]:
    """Return the variables that these statements may read before they set them."""
    return list(dict.fromkeys(_unwritten_reads(statements, set(written))))


def _unwritten_reads(block: Sequence[ast.stmt], written: set[str]) -> Iterator[str]:
    """Yield the reads of variables that are not in `written`, and add those that are surely set."""
    for statement in block:
        inner_blocks = [] if isinstance(statement, DEFINITIONS) else list(blocks_of(statement))
        head: list[ast.AST] = [statement]
        if inner_blocks:
            children = ast.iter_child_nodes(statement)
            head = [child for child in children if isinstance(child, ast.expr | ast.withitem)]
        yield from (name for name in loaded(head) if name not in written)

        branches = [written.union(stored(head)) for _ in inner_blocks]
        for inner, written_there in zip(inner_blocks, branches, strict=True):
            yield from _unwritten_reads(inner, written_there)
        if not inner_blocks:
            written.update(stored(head))
        elif isinstance(statement, ast.If | ast.With):  # one of its blocks surely runs
            written |= set.intersection(*branches)


def call_text(function: str, arguments: Sequence[str], results: Sequence[str]) -> str:
    """Return a statement such as `loss, logits = step(x, y)`."""
    call = f"{function}({', '.join(arguments)})"
    return f"{', '.join(results)} = {call}" if results else call
