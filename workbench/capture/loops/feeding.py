"""Part a loop that reads no `tf.data.Dataset` into the code that makes batches, and its step.

The first becomes a generator: the loop's header, and the statements that the step's arrays depend
on. It travels apart from the model, so it may share nothing that changes with the rest of the body.
"""

import ast
import copy
import functools
import types
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.capture.generators import call_behind
from workbench.capture.loops import compiling, syntax
from workbench.capture.loops.batches import Batches
from workbench.capture.loops.cores import FoundCores, refusal
from workbench.capture.loops.reach import Reach, is_pure, package_of
from workbench.capture.loops.running_loop import (
    ENDLESS,
    Namespace,
    RunningLoop,
    rounds_of,
    value_in,
)
from workbench.capture.loops.selections import has_selection, is_array
from workbench.capture.loops.syntax import calls_in, is_call_of, loaded, read_first, stored
from workbench.capture.origins import definition
from workbench.capture.reading import callee, find_all

_USING_UP = {"pop", "popleft", "popitem"}
_NO_INSTANCES = (type, types.FunctionType, types.ModuleType)


class Fed(NamedTuple):
    loop: RunningLoop  # its data is the generator, and its batch what that yields
    body: list[ast.stmt]  # what is left for the step
    given: dict[ast.expr, str]  # the core's arguments that the batch holds, and their names there
    has_rows: bool  # the batch holds the examples
    ends: bool  # the generator knows where the loop ends


def with_batches(loop: RunningLoop, found: FoundCores) -> Fed:
    """Raises `WorkloadError` if a measurement would not do what the loop does."""
    split = _Split(loop, found)
    header, knows_end = split.header()
    moved = split.feeding(loaded([header, *split.given]) + split.arrays_of_core())
    body = [statement for statement in found.body if statement not in moved]
    counters = set(read_first(moved, stored([header]))).intersection(stored(moved))
    knows_end = knows_end or bool(find_all(ast.Break, *moved))
    if counters and (find_all(ast.Break, *body) or not knows_end):
        raise refusal(loop, f"counts in `{min(counters)}`, and its end depends on the training")

    is_guarded = any(map(_is_guard, moved))
    number, numbers = (None, range(ENDLESS)) if is_guarded else _numbering(loop)
    made = {*stored([header, *moved]), *split.given.values()} - set(stored(filter(None, [number])))
    rest = compiling.replaced(body, split.given)
    first_call = compiling.replaced([split.step], split.given)
    read = loaded(first_call + rest) + sorted(loop.reach_of(*found.span, *body).outer_names)
    names = [name for name in dict.fromkeys(read) if name in made]
    arrays = [name for name in names if name not in loop.space or is_array(loop.space[name])]
    arrays = arrays or split.whole_arrays()
    # The first part tells the number of examples.
    names = list(dict.fromkeys(arrays + names))

    position = found.body.index(split.step)
    header.body = [
        *(statement for statement in found.body[:position] if statement in moved),
        *(_assignment(name, value) for value, name in split.given.items()),
        compiling.statement_at(split.step, f"yield {', '.join(names) or 0},"),
        *(statement for statement in found.body[position:] if statement in moved),
    ]
    steps = None if is_guarded else _length(loop)
    preparing = split.preparing(header)
    cursors = split.cursors([*preparing, header])
    if cursors and steps and steps > 1 and isinstance(header, ast.For):
        # The first round has moved them on, so one batch fewer may be left.
        header.iter = _expression_at(
            header.iter,
            f"(each for _, each in zip(range({steps - 1}), {ast.unparse(header.iter)}))",
        )
    batches = _as_batches(loop, [*preparing, header], cursors)
    unpacking = compiling.statement_at(loop.node, f"{', '.join(names) or '_nothing'}, = 0")
    assert isinstance(unpacking, ast.Assign)
    fed = replace(
        loop,
        dataset=batches,
        batch=unpacking.targets[0],
        number=number,
        numbers=numbers,
        steps=steps,
    )
    return Fed(fed, body, split.given, bool(arrays), knows_end)


class _Split:
    """Knows which statements and expressions depend on the training in no way."""

    def __init__(self, loop: RunningLoop, found: FoundCores) -> None:
        self._loop = loop
        self._found = found
        self._call = found.calls[0]
        self.step = next(each for each in found.body if self._call in ast.walk(each))
        first, *_ = found.span or [self.step]
        if isinstance(first, ast.If):
            raise refusal(loop, "trains only in some of its rounds")
        self._free = [each for each in found.body if each is not self.step]
        self._changed_by_step: set[str] = set()
        while True:
            staying = [each for each in found.body if each not in self._free]
            self._changed_by_step = self._changed(staying)
            still_free = list(filter(self._is_free, self._free))
            if still_free == self._free:
                break
            self._free = still_free
        self.given = {
            value: f"_given_{index}" for index, value in enumerate(self._computed_arguments())
        }

    def _changed(self, statements: Sequence[ast.stmt]) -> set[str]:
        """Return the variables that the statements seem to change, and attributes as `.name`."""
        reach = self._loop.reach_of(*statements)
        own = _mutated(statements, self._loop.space).union(stored(statements))
        within = _mutated(_bodies_of(reach), self._loop.space).union(stored(_bodies_of(reach)))
        return own | {name for name in within if name[0] == "." or name in reach.outer_names}

    def _reads(self, *nodes: ast.AST) -> set[str]:
        reach = self._loop.reach_of(*nodes)
        return {*loaded(nodes), *reach.outer_names, *(f".{name}" for name in reach.attributes)}

    def _is_free(self, node: ast.AST) -> bool:
        if isinstance(node, ast.stmt) and not _is_guard(node):
            jumps = (ast.Break, ast.Continue, ast.Return, ast.Yield, ast.Global, ast.Nonlocal)
            if any(isinstance(part, jumps) for part in ast.walk(node)):
                return False
        elif isinstance(node, ast.If) and not self._is_certain(node.test):
            return False
        touched = self._reads(node).union(stored([node]))
        reach = self._loop.reach_of(node)
        return touched.isdisjoint(self._changed_by_step) and not reach.with_variables

    def _is_certain(self, test: ast.expr) -> bool:
        """Return whether a condition gives the same in a worker, as one on the time does not."""
        return all(map(is_pure, self._loop.reach_of(test).packages))

    def _computed_arguments(self) -> Iterator[ast.expr]:
        if syntax.is_compound(self.step):
            return
        for argument in [*self._call.args, *(keyword.value for keyword in self._call.keywords)]:
            value = argument.value if isinstance(argument, ast.Starred) else argument
            known = value_in(value, self._loop.space)
            may_be_rows = is_array(known) or (known is None and calls_in(value))
            if may_be_rows and not isinstance(value, ast.Name) and self._is_free(value):
                yield value

    def arrays_of_core(self) -> list[str]:
        names = self._reads(self._call, *self._found.span)
        return [name for name in names if is_array(self._loop.space.get(name))]

    def whole_arrays(self) -> list[str]:
        """Return the arrays of a step that takes all of its data each time."""
        code: Sequence[ast.AST] = self._found.span or [self._call]
        gets_a_counter = set(loaded([self._call])).intersection(stored([self._loop.node]))
        if has_selection(*code) or (gets_a_counter and not self._found.span):
            return []
        names = [name for name in loaded(code) if name not in stored([self._loop.node])]
        return [name for name in names if is_array(self._loop.space.get(name))]

    def header(self) -> tuple[syntax.Loop, bool]:
        """Return the loop without its body and progress bar, and whether that keeps its end."""
        node = copy.copy(self._loop.node)
        node.body = []
        node.orelse = []
        if isinstance(node, ast.While):
            if self._is_free(node.test) and self._is_certain(node.test):
                return node, not isinstance(node.test, ast.Constant)
            node.test = ast.copy_location(ast.Constant(value=True), node.test)
            return node, False
        parts = syntax.header_of(node)
        if parts and not parts.number:
            node.iter = parts.data
        is_overwritten = set(loaded([node.iter])).intersection(stored([node.target]))
        if self._is_free(node.iter) and not is_overwritten:
            return node, True
        rounds = rounds_of(node, self._loop.space)
        if not rounds:
            raise refusal(self._loop, "makes its batches from something that the training changes")
        node.iter = _expression_at(node.iter, repr(rounds))
        if parts and parts.number:
            start = ast.unparse(parts.start) if parts.start else 0
            node.iter = _expression_at(node.iter, f"enumerate({rounds!r}, {start})")
        return node, True

    def feeding(self, wanted: Iterable[str]) -> list[ast.stmt]:
        """Return the free statements that these variables depend on, and the free guards."""
        guards = list(filter(_is_guard, self._free))
        needed = self._needed(self._free, self._reads(*guards).union(wanted))
        return [statement for statement in self._free if statement in guards + needed]

    def preparing(self, header: syntax.Loop) -> list[ast.stmt]:
        """Return the statements by which each epoch prepares its batches, such as a shuffle."""
        loop = self._loop
        if not loop.outer_loops:
            return []
        _, epoch_loop = loop.outer_loops[0]
        places = [each for each in loop.places if epoch_loop not in ast.walk(each.statement)]
        earlier = [each for each in syntax.statements_before(places) if not _is_guard(each)]
        return self._needed(list(filter(self._is_free, earlier)), self._reads(header))

    def cursors(self, statements: list[ast.stmt]) -> list[str]:
        """Return the user's objects that are there before the statements, and may keep a place."""
        if not any(name[0] == "." for name in self._changed(statements)):
            return []
        values = {name: self._loop.space.get(name) for name in read_first(statements)}
        return [
            name
            for name, value in values.items()
            if package_of(value) is None and not isinstance(value, _NO_INSTANCES)
        ]

    def _needed(self, statements: list[ast.stmt], names: set[str]) -> list[ast.stmt]:
        while True:
            needed = [each for each in statements if names & self._changed([each])]
            further = self._reads(*needed) - names
            if not further:
                return needed
            names = names | further


def _bodies_of(reach: Reach) -> list[ast.stmt]:
    """Return the statements of the user's functions in this reach."""
    functions = filter(None, map(syntax.function_def, reach.functions))
    return [statement for function in functions for statement in function.body]


def _mutated(statements: Sequence[ast.stmt], space: Namespace) -> set[str]:
    """Return the names of what is changed in place: by an assignment, or a call without result."""
    changed: list[ast.expr] = [
        *find_all(ast.Attribute, *statements),
        *find_all(ast.Subscript, *statements),
    ]
    changed = list(filter(syntax.is_stored, changed))
    for statement in find_all(ast.Expr, *statements):
        match statement.value:
            case ast.Call(ast.Attribute(_, "shuffle") | ast.Name("shuffle"), arguments):
                changed += arguments
            # What a method of the user's changes is read from that method.
            case ast.Call(ast.Attribute(owner) as method) if not definition(
                value_in(method, space)
            ):
                changed.append(owner)
    names = set()
    for node in changed:
        root = space.get(next(iter(loaded([node])), ""))
        if isinstance(root, types.ModuleType) or package_of(root) == "tqdm":
            continue
        whole = node
        while isinstance(whole, ast.Subscript):
            whole = whole.value
        names.add(f".{whole.attr}" if isinstance(whole, ast.Attribute) else ast.unparse(whole))
    return names


def _is_guard(statement: ast.stmt) -> bool:
    """Return whether it is like `if len(rows) < 32: continue`."""
    match statement:
        case ast.If(_, [ast.Break() | ast.Continue()], []):
            return True
    return False


def _expression_at(node: ast.expr, code: str) -> ast.expr:
    statement = compiling.statement_at(node, code)
    assert isinstance(statement, ast.Expr)
    return statement.value


def _assignment(name: str, value: ast.expr) -> ast.stmt:
    return compiling.statement_at(value, f"{name} = {ast.unparse(value)}")


def _numbering(loop: RunningLoop) -> tuple[ast.expr | None, range]:
    """Return the variable that only counts the steps, and its values. No batch need hold it."""
    header = syntax.header_of(loop.node)
    if header and header.number:
        start = value_in(header.start, loop.space) if header.start else 0
        if isinstance(start, int):
            return header.number, range(start, ENDLESS)
    elif header and isinstance(header.batch, ast.Name):
        rounds = rounds_of(loop.node, loop.space)
        if rounds and type(loop.space.get(header.batch.id)) is int:
            return header.batch, rounds
    return None, range(ENDLESS)


def _length(loop: RunningLoop) -> int | None:
    header = syntax.header_of(loop.node)
    if not header:
        return None
    if rounds := rounds_of(loop.node, loop.space):
        return len(rounds)
    sources = header.data.args if is_call_of(header.data, "zip") else [header.data]
    values = [value_in(source, loop.space) for source in sources]
    # An iterator with a length, such as a flow of images, may still go on for ever.
    if all(isinstance(each, Sized) and is_array(each) for each in values):
        return min(map(len, values), default=None)
    return None


def _as_batches(loop: RunningLoop, statements: list[ast.stmt], cursors: list[str]) -> Batches:
    """Return the statements as a generator, which starts each epoch from the same values."""
    if _USING_UP.intersection(map(callee, calls_in(*statements))):
        raise refusal(loop, "uses up its data, which a measurement must read again and again")
    set_there = stored(statements)
    start = {}
    opening = []
    for name in filter(loop.space.__contains__, read_first(statements)):
        value = loop.space[name]
        if package_of(value) == "tqdm" and hasattr(value, "iterable"):
            value = start[name] = value.iterable
        if isinstance(value, types.GeneratorType):
            start[name] = call_behind(value)
            opening.append(f"{name} = {name}.start()")
        elif isinstance(value, Iterator) and package_of(value) == "builtins":
            raise refusal(loop, f"reads `{name}`, which can be read only once")
        elif name in cursors:
            start[name] = functools.partial(copy.copy, value)
            opening.append(f"{name} = {name}()")
        elif name in set_there:
            start[name] = _first_value(loop, name)
    # The user's functions must see the variables that they read from around them.
    shared = loop.reach_of(*statements).outer_names.intersection(set_there)
    parameters = {name: f"_{name}" if name in shared else name for name in start}
    opening[:0] = [f"{name} = _{name}" for name in start if name in shared]
    statements = [compiling.statement_at(loop.node, code) for code in opening] + statements
    function = compiling.as_function(loop, list(parameters.values()), statements, sorted(shared))
    function.__name__ = "batches"
    return Batches(function, tuple(start.values()), {})


def _first_value(loop: RunningLoop, name: str) -> Any:
    """Return a counter's value before the loop, whose first round may have raised it already."""
    for statement in reversed(syntax.statements_before(loop.places)):
        if name in stored([statement]):
            match statement:
                case ast.Assign([ast.Name()], ast.Constant(value)):
                    return value
            break
    return loop.space[name]
