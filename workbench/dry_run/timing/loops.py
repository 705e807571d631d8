"""The user's loops in a timed run. One that uses Keras is cut when its time is up."""

import ast
import collections
import contextlib
import functools
import itertools
import linecache
import math
import numbers
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from workbench.capture.origins import Line, place
from workbench.dry_run.sources import PlainLoop
from workbench.dry_run.timing.ledger import Ledger
from workbench.dry_run.timing.record import Place
from workbench.dry_run.timing.repetition import Repetition

SHARE = 0.4  # of the time that is left, for a loop or a call that is within no loop
PATIENT_SHARE = 0.7  # the same, where running to the end shows much more
_ROUNDS = 3  # that a loop's time is planned for
_UNKNOWN_ROUNDS = 5  # assumed of a loop around `fit` whose length is unknown
_IDLE_RUNS = 20  # after so many without Keras, a loop runs without our hook, which slows it
_COUNTING_SECONDS = 0.3
_DISTANCES = 3  # that give a `while` its length


class Loops:
    """All loops that are running, and what is known of those that have run."""

    def __init__(self, ledger: Ledger, on_end: Callable[[], None]) -> None:
        """`on_end` is called when the outermost loop that uses Keras has ended."""
        self.on_end = on_end
        self.ledger = ledger
        self.running: list[TimedLoop] = []  # outermost first
        self.lengths: dict[Line, int] = {}  # of those that have run to their end
        self.training: set[Line] = set()  # those whose rounds are training steps
        self.idle_runs: collections.Counter[Line] = collections.Counter()
        self.has_trained = False
        self.ends_by_itself: Line | None = None  # an inner loop whose length may change
        self.cut_without_training: Line | None = None  # it may have been making data

    def is_idle(self, line: Line) -> bool:
        return self.idle_runs.get(line, 0) >= _IDLE_RUNS

    @property
    def use_keras(self) -> bool:
        return any(loop.rounds for loop in self.running)

    @property
    def training_place(self) -> Place | None:
        """The innermost running loop whose rounds are training steps."""
        lines = [loop.line for loop in self.running if loop.line in self.training]
        return Place("loop", lines[-1]) if lines else None

    def note_use(self, trains: bool = False) -> None:
        """Note that Keras works within the running loops, which may then be cut."""
        self.has_trained |= trains
        self.idle_runs.clear()
        outer = None
        for loop in list(self.running):  # the sampler calls this too, while loops begin and end
            loop.trains |= trains
            if not loop.rounds:
                loop.begin_timing(outer)
            outer = loop

    def note_gradient(self) -> None:
        if self.running:
            self.training.add(self.running[-1].line)
        self.note_use(trains=True)

    def note_long_fit(self) -> None:
        """Have the running loops go through all rounds if they can: folds and searches differ."""
        for loop in self.running:
            if loop.rounds and not loop.fits:
                loop.fits = True
                loop.rounds.warm_ups = 0
                loop.rounds.finish_by = self.ledger.after_share_of_limit(PATIENT_SHARE)

    def share_for_call(self) -> float:
        """Return the share of the time that is left for a call, given the rounds to come."""
        left = [loop.rounds.rounds_left or _UNKNOWN_ROUNDS for loop in self.running if loop.rounds]
        return SHARE / math.prod(left)

    def note_dataset(self, dataset: Any) -> None:
        """Take the length of the loop that is about to go through this dataset."""
        if self.running and self.running[-1].is_starting:
            self.running[-1].dataset_lengths.append(int(dataset.cardinality()))


class TimedLoop(PlainLoop):
    def __init__(self, loops: Loops, line: Line, frame: types.FrameType) -> None:
        super().__init__()
        self.line = line
        self.rounds: Repetition | None = None  # once it has used Keras
        self.trains = False
        self.fits = False
        self.is_starting = True
        self.dataset_lengths: list[int] = []
        self._loops = loops
        self._ledger = loops.ledger
        self._frame = frame
        self._done = 0
        self._length: int | None = None
        self._rest: Iterator[Any] | None = None  # the items of a `for`
        self._distances: dict[int, float] = {}  # of a `while`, after some of its rounds

    def __enter__(self) -> Any:
        self._loops.running.append(self)
        if self.line in self._loops.training:  # a graph takes its gradients unseen
            self._loops.note_use(trains=True)
        return self

    def __exit__(self, *error: object) -> None:
        loops = self._loops
        loops.running.remove(self)
        self._rest = None  # the script keeps this object, and would have let go of the iterator
        if not self.rounds:
            loops.idle_runs[self.line] += 1
            return
        if self.is_exhausted:
            loops.lengths[self.line] = self._done
        if not loops.use_keras:
            loops.on_end()
        elif not (self.is_exhausted or self.rounds.is_cut):
            loops.ends_by_itself = self.line

    def begin_timing(self, outer: "TimedLoop | None") -> None:
        ledger = self._ledger
        if outer and outer.rounds:
            share = 1 / min(outer.rounds.rounds_left or _ROUNDS, _ROUNDS)
            due_at = ledger.after_share(share, outer.rounds.due_at)
            patient = max(outer.rounds.due_at, outer.rounds.finish_by)
        else:
            due_at = ledger.after_share_of_aim(SHARE)
            patient = ledger.after_share_of_aim(PATIENT_SHARE)
        if not self._loops.has_trained:  # it may be making the data
            patient = ledger.after_share_of_limit(PATIENT_SHARE)
        length = self._length or self._loops.lengths.get(self.line)
        if _may_leave(self.line):
            due_at = patient
        self.rounds = Repetition(ledger, length, due_at, patient, done=self._done)

    def over(self, items: Iterable[Any]) -> Iterator[Any]:
        self._rest = iter(items)
        self._length = _length_of(items) or max(0, min(self.dataset_lengths, default=0)) or None
        self.is_starting = False
        if self.rounds and self._length:
            self.rounds.length = self._length
        for self._done, item in enumerate(self._rest):  # noqa: B020
            yield item
            if self.rounds and self._is_cut(self._done + 1):
                return
        self._done += 1
        self.is_exhausted = True

    def goes_on(self) -> bool:
        if self.is_starting:
            self.is_starting = False
            return True
        self._done += 1
        return not (self.rounds and self._is_cut(self._done))

    def _is_cut(self, done: int) -> bool:
        assert self.rounds
        if self.line in self._loops.training:
            self._ledger.add(Place("loop", self.line), calls=1)
        if self._rest is None:
            self._project_while(done)
        if not self.rounds.is_due(done):
            return False
        if self.rounds.length is None and self._rest is not None:
            self.rounds.length = self._count_rest(done)
            if self.rounds.length == done:  # that was its last round
                return False
        self.cut(done)
        if not self.trains:
            self._loops.cut_without_training = self.line
        return True

    def cut(self, done: int) -> None:
        """Book the rounds after so many, or say that their number is unknown."""
        assert self.rounds
        if self.rounds.length is None:
            why = "its length is unknown"
            if rate := self.rounds.rate():
                why += f"; it makes {rate:,.3g} rounds per second"
            self._ledger.record.left_out[f"the rest of the loop at {place(*self.line)}"] = why
        elif inner := self._loops.ends_by_itself:
            self._ledger.record.notes[:] = [
                f"The loop at {place(*inner)} ends by a condition. If it gets longer as the model"
                " learns, as episodes do, the rounds that were not run take longer than this."
            ]
        self.rounds.cut(done, _may_leave(self.line))

    def _count_rest(self, done: int) -> int | None:
        """Go through the remaining items without the loop's body, if that is quick."""
        assert self._rest is not None
        give_up_at = self._ledger.spent + _COUNTING_SECONDS
        with self._ledger.unbilled():
            for _ in self._rest:
                done += 1
                if self._ledger.spent > give_up_at:
                    return None
        return done

    def _project_while(self, done: int) -> None:
        """Take the length of `while step < steps` from how fast the two sides approach."""
        assert self.rounds
        rounds = list(self._distances)
        if rounds and done - rounds[0] < 2 * (rounds[-1] - rounds[0]):
            return
        self._distances[done] = _distance(self.line, self._frame)
        distances = list(self._distances.values())
        # A count falls every time, and a score that must reach a goal does not.
        is_counting = all(later < earlier for earlier, later in itertools.pairwise(distances))
        self.rounds.length = None
        if is_counting and len(distances) >= _DISTANCES:
            each_round = (distances[0] - distances[-1]) / (done - rounds[0])
            self.rounds.length = done + math.ceil(distances[-1] / each_round)


def _length_of(items: Iterable[Any]) -> int:
    """Return 0 if it is unknown."""
    with contextlib.suppress(TypeError, NotImplementedError, OverflowError):
        return operator.length_hint(items)
    return 0


@functools.cache
def _loop_at(line: Line) -> ast.For | ast.While:
    file, number = line
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    return next(n for n in nodes if isinstance(n, ast.For | ast.While) and n.lineno == number)


@functools.cache
def _may_leave(line: Line) -> bool:
    """Tell whether a `break` or a `return` can end the loop."""

    def leaves(node: ast.AST, is_nested: bool) -> bool:
        if isinstance(node, ast.Return) or (isinstance(node, ast.Break) and not is_nested):
            return True
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            return False
        is_nested |= isinstance(node, ast.For | ast.While)
        return any(leaves(child, is_nested) for child in ast.iter_child_nodes(node))

    return any(leaves(statement, False) for statement in _loop_at(line).body)


def _distance(line: Line, frame: types.FrameType) -> float:
    """Return how far apart the sides of a `while`'s comparison are: NaN unless both are whole."""
    match _loop_at(line):
        case ast.While(ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], [right])):
            nodes = itertools.chain(ast.walk(left), ast.walk(right))
            if any(isinstance(node, ast.Call | ast.NamedExpr) for node in nodes):
                return math.nan
            pair = f"({ast.unparse(left)}, {ast.unparse(right)})"
            sides = eval(pair, frame.f_globals, frame.f_locals)
            if all(isinstance(side, numbers.Real) and side % 1 == 0 for side in sides):
                return abs(float(sides[0] - sides[1]))
    return math.nan
