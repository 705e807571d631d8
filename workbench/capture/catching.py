"""`Catcher`: counts the user's fits and training loops while their code runs, and takes the one that is wanted."""

import ast
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import tensorflow as tf

from workbench.capture.later import Later
from workbench.capture.live import Caught
from workbench.capture.loops import extraction, running_loop, syntax
from workbench.capture.loops.reach import Reach
from workbench.capture.loops.running_loop import RunningLoop, places_of, space_of
from workbench.capture.origins import Site, definition, place
from workbench.capture.watching import Running, users_frames
from workbench.compat.interfaces import ModelLike
from workbench.errors import WorkloadError

_SKIPPED = (
    "The earlier training was skipped, so the weights are untrained but for a few steps. Speed and"
    " memory hold; what is learnt does not."
)
# Gets the function that gives what was caught, or raises why not.
End = Callable[[Callable[[], Caught]], NoReturn]


class Skipper(Protocol):
    """Gets past the trainings before the one that is wanted."""

    def begin(self) -> None: ...

    def short_fit(
        self, real: Any, model: ModelLike, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any: ...


@dataclass
class Catcher:
    index: int
    skipper: Skipper | None  # None lets the earlier trainings run in full
    end: End
    later_cells: Sequence[tuple[str, str]]
    count: int = 0  # the trainings so far
    _remarks: list[str] = field(default_factory=list)
    _fits_running: int = 0
    # Those that ran, and whether each is skipped.
    _loops: dict[tuple[str, int], bool] = field(default_factory=dict)
    _examined: set[object] = field(default_factory=set)  # calls that start no training
    _iterators: weakref.WeakKeyDictionary[Any, tuple[Any, Site]] = field(
        default_factory=weakref.WeakKeyDictionary
    )

    def fit(self, real: Any, model: ModelLike, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.count >= self.index:
            frames = users_frames(outside="fit")
            self.end(lambda: Caught(model, args, kwargs, self._remarks_on(frames, repeats=True)))
        self._pass()
        self._fits_running += 1
        try:
            if self.skipper:
                return self.skipper.short_fit(real, model, args, kwargs)
            return real(model, *args, **kwargs)
        finally:
            self._fits_running -= 1

    def _pass(self) -> None:
        if self.skipper and _SKIPPED not in self._remarks:
            self._remarks.append(_SKIPPED)
            self.skipper.begin()
        self.count += 1

    def _remarks_on(self, frames: list[Running], repeats: bool = False) -> list[str]:
        later = Later(frames, self.later_cells)
        again = [
            each.site
            for each in frames[-1:]
            if repeats and any(syntax.loops_among(places_of(f)) for f in frames)
        ]
        fit = later.fit() or next(((site.file, site.line) for site in again), None)
        if not (where := fit or later.loop()):
            return self._remarks
        follows = f"Another {'fit' if fit else 'training loop'} follows, at {place(*where)}."
        how = (
            f"fit_index={self.index + 1} takes it, and skip_earlier=True then spares you the"
            " training before it."
        )
        return [*self._remarks, f"{follows} {how}"]

    def _frames(self) -> list[Running]:
        return [] if self._fits_running else users_frames()

    def iterate(self, real: Any, dataset: Any) -> Any:
        if not (tf.executing_eagerly() and (frames := self._frames())):
            return real(dataset)
        is_skipped = self._consider(frames, dataset)
        # One step sets what later lines may read.
        iterator = real(dataset.take(1) if is_skipped else dataset)
        self._iterators[iterator] = dataset, frames[-1].site
        return iterator

    def read(self, iterator: Any) -> None:
        if iterator in self._iterators and tf.executing_eagerly() and (frames := self._frames()):
            dataset, site = self._iterators[iterator]
            if site.line != frames[-1].site.line:
                self._consider(frames, dataset, site)

    def _consider(
        self, frames: list[Running], dataset: Any, iterated_at: Site | None = None
    ) -> bool:
        """Take the loop if it is the one. Else return whether it is to be skipped."""
        if (key := (frames[-1].site, iterated_at)) in self._examined:
            return False
        loop = running_loop.find(frames, dataset, iterated_at)
        if loop and (header := (loop.site.file, loop.site.line)) in self._loops:
            return self._loops[header]
        if not (loop and (loop.reach.learns or loop.reach.assigns)):
            self._examined.add(key)
            return False
        later, self._loops[header] = Later(frames, self.later_cells), False
        if later.fit() or (not loop.reach.learns and later.loop()):
            if loop.reach.learns:
                self._remarks.append(
                    f"The loop at {place(*header)} has run in full. For it, use"
                    " Workbench.from_step."
                )
            return False
        if self.count >= self.index:
            self.end(lambda: self._caught(loop))
        self._pass()
        self._loops[header] = self.skipper is not None
        return self._loops[header]

    def _caught(self, loop: RunningLoop) -> Caught:
        taken = extraction.take(loop)
        remarks = [*taken.remarks, *self._remarks_on(loop.frames)]
        return Caught(
            taken.model,
            (),
            taken.arguments,
            remarks,
            taken.left_out,
            (loop.site, taken.lines, loop.node),
        )

    def update(self) -> None:
        """A variable learns outside any fit.

        Unless a loop that we let run does that, nothing here can be taken.
        """
        frames = self._frames()
        if not frames or (key := tuple(running.site for running in frames)) in self._examined:
            return
        self._examined.add(key)
        loops = [
            (running, loop) for running in frames for loop in syntax.loops_among(places_of(running))
        ]
        if any((running.site.file, loop.lineno) in self._loops for running, loop in loops):
            return
        later = Later(frames, self.later_cells)
        if not later.fit() and not later.loop():
            self.end(lambda: _refuse(frames, loops))


def _refuse(frames: list[Running], loops: list[tuple[Running, ast.For | ast.While]]) -> NoReturn:
    """With the names from the innermost loop that holds a whole step."""
    step, data, where = "train_step", "batches", (frames[-1].site.file, frames[-1].site.line)
    for running, loop in loops:
        space = space_of(running)
        if not Reach.of(loop.body, space).differentiates and loop is not loops[0][1]:
            continue
        where = running.site.file, loop.lineno
        calls = (
            part
            for statement in loop.body
            for part in ast.walk(statement)
            if isinstance(part, ast.Call)
        )
        own = [call for call in calls if definition(running_loop.value_in(call.func, space))]
        step = next(
            (ast.unparse(call.func) for call in own if Reach.of([call], space).learns), "train_step"
        )
        header = syntax.header_of(loop) if isinstance(loop, ast.For) else None
        is_data = (
            header
            and not running_loop.rounds_of(loop, space)
            and len(ast.unparse(header.data)) < 50
        )
        data = ast.unparse(header.data) if header and is_data else "batches"
    data = f"tf.data.Dataset.{data}" if data.startswith("zip(") else data
    raise WorkloadError(
        f"The training at {place(*where)} is no Python loop over a tf.data.Dataset, so it cannot be"
        " found by itself. With a function for one batch, and a dataset or any iterable of"
        f" batches, write in its place: wb.Workbench.from_step({step}, {data}, epochs=3)"
    )
