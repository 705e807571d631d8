"""`RunningLoop`: the loop of the user's that is about to read its first batch from a dataset."""

import ast
import builtins
import contextlib
import functools
import inspect
import sys
from dataclasses import dataclass, field
from typing import Any

from workbench.capture.loops import syntax
from workbench.capture.loops.reach import Reach, package_of
from workbench.capture.loops.syntax import Place
from workbench.capture.origins import Site
from workbench.capture.reading import callee, end_of
from workbench.capture.watching import Running

_PLAIN = (
    ast.Name,
    ast.Attribute,
    ast.Subscript,
    ast.Constant,
    ast.BinOp,
    ast.UnaryOp,
    ast.Tuple,
    ast.Slice,
)


def value_in(node: ast.expr, space: dict[str, Any]) -> Any:
    """The value of an expression whose evaluation changes nothing. None for any other."""
    for part in ast.walk(node):
        is_harmless = isinstance(part, ast.Call) and getattr(part.func, "id", "") in {
            "len",
            "int",
            "range",
            "min",
            "max",
        }
        if isinstance(part, ast.expr) and not (is_harmless or isinstance(part, _PLAIN)):
            return None
    with contextlib.suppress(NameError, AttributeError, LookupError, TypeError, ValueError):
        return eval(compile(ast.Expression(node), "<string>", "eval"), dict(space))
    return None


def space_of(running: Running) -> dict[str, Any]:
    return {**running.frame.f_globals, **running.frame.f_locals}


def places_of(running: Running) -> list[Place]:
    return syntax.places_around(
        syntax.tree_of(running.site.file), running.site.line, running.site.end
    )


def rounds_of(loop: ast.For | ast.While, space: dict[str, Any]) -> range | None:
    if not isinstance(loop, ast.For) or not (header := syntax.header_of(loop)):
        return None
    counted = header.data
    if isinstance(counted, ast.Call) and callee(counted) in {"trange", "range"}:  # also tf.range
        counted = ast.copy_location(
            ast.Call(ast.Name("range", ast.Load()), counted.args, []), counted
        )
    return (
        rounds
        if isinstance(rounds := value_in(ast.fix_missing_locations(counted), space), range)
        else None
    )


@dataclass
class RunningLoop:
    frames: list[Running]
    places: list[Place]  # from the function's body down to the loop
    dataset: Any
    data: Site | None  # the expression that gave the dataset, if there is one
    batch: ast.expr  # the variables that get a batch, or the call of `next` that gives it
    number: ast.expr | None = None  # the variable that counts the batches
    numbers: range = field(default=range(2**62))
    steps: int | None = None  # in an epoch, where the data does not end it

    @property
    def node(self) -> ast.For | ast.While:
        return syntax.loops_among(self.places)[-1]

    @property
    def site(self) -> Site:
        return Site(
            self.frames[-1].site.file,
            self.node.lineno,
            (self.node.lineno, self.node.col_offset + 1),
        )

    @functools.cached_property
    def space(self) -> dict[str, Any]:
        return space_of(self.frames[-1])

    @functools.cached_property
    def reach(self) -> Reach:
        return Reach.of(self.node.body, self.space)

    @functools.cached_property
    def outer_loops(self) -> list[tuple[Running, ast.For | ast.While]]:
        """Innermost first, also in the functions that have called this one."""
        around = [
            (running, loop)
            for running in self.frames
            for loop in syntax.loops_among(places_of(running))
        ]
        return [each for each in reversed(around) if each[1] is not self.node]


def find(
    frames: list[Running], dataset: Any, iterated_at: Site | None = None
) -> RunningLoop | None:
    """For code that starts to iterate over `dataset`, or reads from the iterator that it made at `iterated_at`."""
    running = frames[-1]
    places, space = places_of(running), space_of(running)
    if not (loops := syntax.loops_among(places)):
        return None
    loop, data = loops[-1], _argument_of_iter(iterated_at) if iterated_at else None
    places = places[: [place.statement for place in places].index(loop) + 1]
    if (
        isinstance(loop, ast.For)
        and running.site.line <= (loop.iter.end_lineno or 0)
        and not _next_at(running)
    ):
        if not (header := syntax.header_of(loop)):
            return None
        given = value_in(header.data, space)
        if not iterated_at and (given is dataset or _makes_a_dataset(header.data, space)):
            data = Site(running.site.file, header.data.lineno, end_of(header.data))
        elif given is None or not (iterated_at or getattr(given, "iterable", None) is dataset):
            # As a tqdm holds it.
            return None
        start = (header.start and value_in(header.start, space)) or 0
        return RunningLoop(
            frames, places, dataset, data, header.batch, header.number, range(start, 2**62)
        )
    if not (iterated_at and (call := _next_at(running))):
        return None
    if not (rounds := rounds_of(loop, space)):
        return (
            RunningLoop(frames, places, dataset, data, call)
            if isinstance(loop, ast.While)
            else None
        )
    assert isinstance(loop, ast.For)
    return RunningLoop(
        frames,
        places,
        dataset,
        data,
        call,
        loop.target,
        range(rounds.start, 2**62, rounds.step),
        len(rounds),
    )


def _next_at(running: Running) -> ast.Call | None:
    call = syntax.ending_at(syntax.tree_of(running.site.file), running.site.end)
    calls = (part for part in ast.walk(call) if isinstance(part, ast.Call)) if call else ()
    return next(
        (part for part in calls if callee(part) == "next" and end_of(part) == running.site.end),
        None,
    )


def _argument_of_iter(site: Site) -> Site | None:
    call = syntax.ending_at(syntax.tree_of(site.file), site.end)
    if not (isinstance(call, ast.Call) and callee(call) == "iter" and len(call.args) == 1):
        return None
    return Site(site.file, call.args[0].lineno, end_of(call.args[0]))


def _makes_a_dataset(node: ast.expr, space: dict[str, Any]) -> bool:
    """False for what reads a dataset and gives something else, such as `zip`, `list` or `islice`."""
    if not isinstance(node, ast.Call) or callee(node) == "as_numpy_iterator":
        return False
    function = value_in(node.func, vars(builtins) | space)
    return (
        function is None
        or inspect.ismethod(function)
        or package_of(function) not in sys.stdlib_module_names
    )
