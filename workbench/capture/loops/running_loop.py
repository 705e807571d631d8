"""Recognise the user's loop when it first reads from a dataset, or else within its first step."""

import ast
import builtins
import functools
import inspect
import sys
from dataclasses import dataclass
from typing import Any

from workbench.capture.loops import syntax
from workbench.capture.loops.reach import Following, Reach, package_of
from workbench.capture.loops.syntax import Loop, Place, is_call_of
from workbench.capture.origins import Site
from workbench.capture.reading import callee, end_of, find_all
from workbench.capture.watching import Running

Namespace = dict[str, Any]  # the values of variables, by name

# What an expression may consist of, if evaluating it is to change nothing.
_PURE_NODES = (
    ast.Name,
    ast.Attribute,
    ast.Subscript,
    ast.Constant,
    ast.BinOp,
    ast.UnaryOp,
    ast.Tuple,
    ast.Slice,
)
_PURE_FUNCTIONS = {"len", "int", "range", "min", "max"}
ENDLESS = 2**62


@dataclass
class RunningLoop:
    frames: list[Running]  # the user's, down to the loop's own
    places: list[Place]  # from the function's body down to the loop
    dataset: Any  # None for other data, until `feeding` has made a generator of it
    data: Site | None  # the expression that gave the dataset, if there is one
    batch: ast.expr  # the variables that get a batch, or the call of `next` that gives it
    number: ast.expr | None = None  # the variable that counts the batches
    numbers: range = range(ENDLESS)  # the values of that variable
    steps: int | None = None  # in an epoch, where the data does not end it

    @property
    def own_loops(self) -> list[Loop]:
        """The loops in its own function, outermost first. The last is this one."""
        return syntax.loops_among(self.places)

    @property
    def node(self) -> Loop:
        return self.own_loops[-1]

    @property
    def body(self) -> list[ast.stmt]:
        return self.node.body

    @property
    def later(self) -> list[ast.stmt]:
        """The statements that follow the loop in its function."""
        return [statement for place in reversed(self.places) for statement in place.later]

    @property
    def file(self) -> str:
        return self.frames[-1].site.file

    @property
    def site(self) -> Site:
        line, column = syntax.start_of(self.node)
        return Site(self.file, line, (line, column + 1))

    @property
    def batch_names(self) -> set[str]:
        return set(syntax.stored([self.batch]))

    @property
    def number_names(self) -> list[str]:
        return syntax.stored([self.number]) if self.number else []

    @property
    def globals(self) -> Namespace:
        return self.frames[-1].frame.f_globals

    @property
    def locals(self) -> list[str]:
        """The variables of its function. A loop at the top level has none."""
        own = self.frames[-1].frame.f_locals
        return [] if own is self.globals else list(own)

    @functools.cached_property
    def space(self) -> Namespace:
        return space_of(self.frames[-1])

    @functools.cached_property
    def reach(self) -> Reach:
        return self.reach_of(*self.body)

    def reach_of(self, *nodes: ast.AST, following: Following = "all") -> Reach:
        return Reach.of(nodes, self.space, following)

    def called_by(self, call: ast.Call) -> Any:
        """Return the function that a call in the loop would run, or None if that is not known."""
        return value_in(call.func, self.space)

    @functools.cached_property
    def outer_loops(self) -> list[tuple[Running, Loop]]:
        """The loops around it, innermost first, also in the functions that have called it."""
        around = loops_around(self.frames)
        nodes = [loop for _, loop in around]
        return around[: nodes.index(self.node)][::-1]


def loops_around(frames: list[Running]) -> list[tuple[Running, Loop]]:
    """Return the loops that are running in these calls, outermost first."""
    return [(each, loop) for each in frames for loop in syntax.loops_among(places_of(each))]


def around_step(frames: list[Running]) -> RunningLoop | None:
    """Return the loop whose round is one training step, if the running code is within one.

    That is the innermost loop which learns, unless the one around it also learns by itself, as a
    GAN's does around the rounds of its critic.
    """
    found = None
    learns_beside = False
    for depth in reversed(range(len(frames))):
        space = space_of(frames[depth])
        places = places_of(frames[depth])
        while places:
            place = places[-1]
            loop = place.statement
            if isinstance(loop, Loop):
                if found and not learns_beside:
                    return found
                if Reach.of(loop.body, space).learns:
                    batch = getattr(loop, "target", ast.Tuple([], ast.Store()))
                    found = RunningLoop(frames[: depth + 1], places, None, None, batch)
                    learns_beside = False
            if found and Reach.of(place.earlier + place.later, space).learns:
                learns_beside = True
            places = places[:-1]
    return found


def find(
    frames: list[Running], dataset: Any, iterated_at: Site | None = None
) -> RunningLoop | None:
    """Return the loop that is reading `dataset`, if the user's running code is one.

    Without `iterated_at`, the code starts to iterate over the dataset. With it, the code reads
    from the iterator that it made there.
    """
    site = frames[-1].site
    places = places_of(frames[-1])
    while places and not isinstance(places[-1].statement, Loop):
        places.pop()
    if not places:
        return None
    loop = syntax.loops_among(places)[-1]
    space = space_of(frames[-1])
    data = _argument_of_iter(iterated_at) if iterated_at else None
    found = functools.partial(RunningLoop, frames, places, dataset)

    reading = _call_of_next(site)
    if reading and iterated_at:
        if isinstance(loop, ast.While):
            return found(data, reading)
        rounds = rounds_of(loop, space)
        if not rounds:
            return None
        numbers = range(rounds.start, ENDLESS, rounds.step)
        return found(data, reading, loop.target, numbers, len(rounds))

    is_in_header = isinstance(loop, ast.For) and site.line <= end_of(loop.iter)[0]
    header = syntax.header_of(loop)
    if reading or not is_in_header or not header:
        return None
    given = value_in(header.data, space)
    if iterated_at:
        if given is None:
            return None
    elif given is dataset or _makes_a_dataset(header.data, space):
        data = site_of(header.data, site.file)
    elif getattr(given, "iterable", None) is not dataset:  # where a tqdm holds it
        return None
    start = value_in(header.start, space) if header.start else 0
    return found(data, header.batch, header.number, range(start or 0, ENDLESS))


def value_in(node: ast.expr, space: Namespace) -> Any:
    """Return the value of an expression whose evaluation changes nothing. None for any other."""
    for part in find_all(ast.expr, node):
        is_pure_call = isinstance(part, ast.Call) and ast.unparse(part.func) in _PURE_FUNCTIONS
        if not (is_pure_call or isinstance(part, _PURE_NODES)):
            return None
    try:
        return eval(compile(ast.Expression(node), "<string>", "eval"), dict(space))
    except (NameError, AttributeError, LookupError, TypeError, ValueError):
        return None


def space_of(running: Running) -> Namespace:
    return {**running.frame.f_globals, **running.frame.f_locals}


def places_of(running: Running) -> list[Place]:
    site = running.site
    return syntax.places_around(syntax.tree_of(site.file), site.line, site.end)


def site_of(node: ast.expr, file: str) -> Site:
    return Site(file, node.lineno, end_of(node))


def rounds_of(loop: Loop, space: Namespace) -> range | None:
    """Return the range that a loop goes through, if it is such a loop."""
    header = syntax.header_of(loop)
    if not header:
        return None
    counted = header.data
    if is_call_of(counted, "range", "trange"):  # also tf.range
        counted = ast.Call(ast.Name("range", ast.Load()), counted.args, [])
    rounds = value_in(ast.fix_missing_locations(counted), space)
    return rounds if isinstance(rounds, range) else None


def _expression_at(site: Site) -> ast.expr | None:
    return syntax.ending_at(syntax.tree_of(site.file), site.end)


def _call_of_next(site: Site) -> ast.Call | None:
    call = _expression_at(site)
    return call if is_call_of(call, "next") else None


def _argument_of_iter(site: Site) -> Site | None:
    call = _expression_at(site)
    if is_call_of(call, "iter") and len(call.args) == 1:
        return site_of(call.args[0], site.file)
    return None


def _makes_a_dataset(node: ast.expr, space: Namespace) -> bool:
    """Return whether a call may give a dataset. `zip`, `list` and `islice` only read one."""
    if not isinstance(node, ast.Call) or callee(node) == "as_numpy_iterator":
        return False
    function = value_in(node.func, vars(builtins) | space)
    if function is None or inspect.ismethod(function):
        return True
    return package_of(function) not in sys.stdlib_module_names
