"""`Catcher`: count the user's fits and training loops as they run, and take the wanted one."""

import ast
import re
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
from workbench.capture.origins import FoundLoop, Site, definition, line_of, place
from workbench.capture.reading import find_all
from workbench.capture.watching import Running, users_frames
from workbench.compat.interfaces import ModelLike
from workbench.errors import WorkloadError

_SKIPPED = (
    "The earlier training was skipped, so the weights are untrained but for a few steps. Speed and"
    " memory hold; what is learnt does not."
)
# Ends the user's code. It gets a function that returns the training, or raises why it cannot.
End = Callable[[Callable[[], Caught]], NoReturn]

_Loop = ast.For | ast.While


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
    # The file and line of each loop that ran -> whether it is skipped.
    _loops: dict[object, bool] = field(default_factory=dict)
    _examined: set[object] = field(default_factory=set)  # calls that start no training
    _iterators: weakref.WeakKeyDictionary[Any, tuple[Any, Site]] = field(
        default_factory=weakref.WeakKeyDictionary
    )

    def fit(self, real: Any, model: ModelLike, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.count >= self.index:
            frames = users_frames(outside="fit")
            self.end(lambda: Caught(model, args, kwargs, self._remarks_on(frames, is_fit=True)))
        self._let_pass()
        self._fits_running += 1
        try:
            if self.skipper:
                return self.skipper.short_fit(real, model, args, kwargs)
            return real(model, *args, **kwargs)
        finally:
            self._fits_running -= 1

    def _let_pass(self) -> None:
        if self.skipper and _SKIPPED not in self._remarks:
            self._remarks.append(_SKIPPED)
            self.skipper.begin()
        self.count += 1

    def _remarks_on(self, frames: list[Running], is_fit: bool = False) -> list[str]:
        """Return the remarks on the training that is taken, with one that names the next."""
        later = Later(frames, self.later_cells)
        fit = later.fit()
        if not fit and is_fit and _loops_around(frames):
            fit = line_of(frames[-1].site)  # the same call, in the loop's next round
        where = fit or later.loop()
        if not where:
            return self._remarks
        kind = "fit" if fit else "training loop"
        return [
            *self._remarks,
            f"Another {kind} follows, at {place(*where)}. fit_index={self.index + 1} takes it, and"
            " skip_earlier=True then spares you the training before it.",
        ]

    def _frames(self) -> list[Running]:
        """Return the user's running calls, or none within a `fit`."""
        return [] if self._fits_running else users_frames()

    def iterate(self, real: Any, dataset: Any) -> Any:
        frames = self._frames()
        if not (frames and tf.executing_eagerly()):
            return real(dataset)
        is_skipped = self._consider(frames, dataset)
        # A skipped loop takes one step, which sets what later lines may read.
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
        """Take the loop if it is the wanted one. Otherwise return whether it is to be skipped."""
        call = frames[-1].site, iterated_at
        if call in self._examined:
            return False
        loop = running_loop.find(frames, dataset, iterated_at)
        if loop and line_of(loop.site) in self._loops:
            return self._loops[line_of(loop.site)]
        if not (loop and (loop.reach.learns or loop.reach.assigns)):
            self._examined.add(call)
            return False
        header = loop.site.file, loop.site.line
        self._loops[header] = False
        later = Later(frames, self.later_cells)
        if later.fit() or (not loop.reach.learns and later.loop()):
            if loop.reach.learns:
                self._remarks.append(
                    f"The loop at {place(*header)} has run in full. For it, use"
                    " Workbench.from_step."
                )
            return False
        if self.count >= self.index:
            self.end(lambda: self._caught(loop))
        self._let_pass()
        self._loops[header] = self.skipper is not None
        return self._loops[header]

    def _caught(self, loop: RunningLoop) -> Caught:
        taken = extraction.take(loop)
        remarks = [*taken.remarks, *self._remarks_on(loop.frames)]
        found = FoundLoop(loop.site, taken.lines, loop.node)
        return Caught(taken.model, (), taken.arguments, remarks, taken.left_out, found)

    def update(self) -> None:
        """Note that a variable learns outside any fit.

        Unless a loop that we let run does that, or a training follows, nothing can be taken.
        """
        frames = self._frames()
        call = tuple(running.site for running in frames)
        if not frames or call in self._examined:
            return
        self._examined.add(call)
        loops = _loops_around(frames)
        if any((running.site.file, loop.lineno) in self._loops for running, loop in loops):
            return
        later = Later(frames, self.later_cells)
        if not (later.fit() or later.loop()):
            self.end(lambda: _refuse(frames))


def _loops_around(frames: list[Running]) -> list[tuple[Running, _Loop]]:
    """Return the loops that are running in these calls, outermost first."""
    return [(each, loop) for each in frames for loop in syntax.loops_among(places_of(each))]


def _refuse(frames: list[Running]) -> NoReturn:
    """Raise the `from_step` call to write, named from the innermost loop with a whole step."""
    step = "train_step"
    data = "batches"
    where = frames[-1].site.file, frames[-1].site.line
    for depth, (running, loop) in enumerate(_loops_around(frames)):
        space = space_of(running)
        if depth == 0 or Reach.of(loop.body, space).differentiates:
            step = _step_in(loop, space)
            data = _data_of(loop, space)
            where = running.site.file, loop.lineno
    raise WorkloadError(
        f"The training at {place(*where)} is no Python loop over a tf.data.Dataset, so it cannot be"
        " found by itself. With a function for one batch, and a dataset or any iterable of"
        f" batches, write in its place: wb.Workbench.from_step({step}, {data}, epochs=3)"
    )


def _step_in(loop: _Loop, space: dict[str, Any]) -> str:
    for call in find_all(ast.Call, *loop.body):
        if definition(running_loop.value_in(call.func, space)) and Reach.of([call], space).learns:
            return ast.unparse(call.func)
    return "train_step"


def _data_of(loop: _Loop, space: dict[str, Any]) -> str:
    header = isinstance(loop, ast.For) and syntax.header_of(loop)
    if header and not running_loop.rounds_of(loop, space):
        text = ast.unparse(header.data)
        if len(text) < 50:
            return re.sub(r"^zip\(", "tf.data.Dataset.zip(", text)
    return "batches"
