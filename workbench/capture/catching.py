"""`Catcher`: count the user's fits and training loops as they run, and take the wanted one."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import numpy as np
import tensorflow as tf

from workbench.capture.later import Later
from workbench.capture.live import Caught
from workbench.capture.loops import extraction, running_loop
from workbench.capture.loops.cores import OWN_STEP, refusal
from workbench.capture.loops.reach import Reach
from workbench.capture.loops.running_loop import RunningLoop, loops_around, rounds_of, space_of
from workbench.capture.origins import FoundLoop, Line, Site, line_of, place
from workbench.capture.watching import Running, users_frames
from workbench.compat.interfaces import ModelLike
from workbench.errors import WorkloadError

_SKIPPED = (
    "The earlier training was skipped, so the weights are untrained but for a few steps. Speed and"
    " memory hold; what is learnt does not."
)
_MOST_INNER_ROUNDS = 16  # of a loop within one step, such as that of a GAN's critic
# Ends the user's code. It gets a function that returns the training, or raises why it cannot.
End = Callable[[Callable[[], Caught]], NoReturn]


class Skipper(Protocol):
    """Gets past the trainings before the one that is wanted."""

    def begin(self) -> None: ...

    def short_fit(
        self, real: Any, model: ModelLike, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any: ...


@dataclass
class Catcher:
    wanted: int | Line  # the index of a training, or its line
    skipper: Skipper | None  # None lets the earlier trainings run in full
    end: End
    later_cells: Sequence[tuple[str, str]]
    count: int = 0  # the trainings so far
    # The place of the training that is taken, as a dry run counts: among the fits, or else among
    # all trainings.
    position: int = 0
    _fits: int = 0
    # The calls that led to each outermost loop that has trained, and its line.
    _loop_trainings: set[object] = field(default_factory=set)
    _other_use: str = ""  # of a model, as the reason why there is no step
    _remarks: list[str] = field(default_factory=list)
    _fits_running: int = 0
    # The file and line of each loop that ran -> whether it is skipped.
    _loops: dict[object, bool] = field(default_factory=dict)
    _examined: set[object] = field(default_factory=set)  # calls that start no training
    _iterators: weakref.WeakKeyDictionary[Any, tuple[Any, Site]] = field(
        default_factory=weakref.WeakKeyDictionary
    )

    def fit(self, real: Any, model: ModelLike, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        frames = users_frames(outside="fit")
        if self._is_due() or self.wanted in _lines_of(frames[-1:]):
            self.position = self._fits
            self.end(lambda: Caught(model, args, kwargs, self._remarks_on(frames, is_fit=True)))
        self._let_pass()
        self._fits += 1
        self._fits_running += 1
        try:
            if self.skipper:
                return self.skipper.short_fit(real, model, args, kwargs)
            return real(model, *args, **kwargs)
        finally:
            self._fits_running -= 1

    def _is_due(self) -> bool:
        return isinstance(self.wanted, int) and self.count >= self.wanted

    def _is_at(self, frames: list[Running]) -> bool:
        """Return whether the wanted line is the running one, or that of a loop around it."""
        return self.wanted in [*_headers_around(frames), *_lines_of(frames[-1:])]

    def _let_pass(self, can_skip: bool = True) -> None:
        if can_skip and self.skipper and _SKIPPED not in self._remarks:
            self._remarks.append(_SKIPPED)
            self.skipper.begin()
        self.count += 1

    def _remarks_on(self, frames: list[Running], is_fit: bool = False) -> list[str]:
        """Return the remarks on the training that is taken, with one that names the next."""
        if not isinstance(self.wanted, int):
            return self._remarks
        later = Later(frames, self.later_cells)
        fit = later.fit()
        if not fit and is_fit and loops_around(frames):
            fit = line_of(frames[-1].site)  # the same call, in the loop's next round
        where = fit or later.loop()
        if not where:
            return self._remarks
        kind = "fit" if fit else "training loop"
        return [
            *self._remarks,
            f"Another {kind} follows, at {place(*where)}. fit_index={self.wanted + 1} takes it, and"
            " skip_earlier=True then spares you the training before it. Without fit_index, diagnose"
            " and tune take the largest training.",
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
        if self._is_wanted_loop(frames, header, only_assigns=not loop.reach.learns):
            self.end(lambda: self._caught(loop))
        return self._loops[header]

    def _is_wanted_loop(
        self, frames: list[Running], header: Line, only_assigns: bool = False, can_skip: bool = True
    ) -> bool:
        """Return whether to take this loop. Otherwise count it, and note whether it is skipped."""
        self._loops[header] = False
        running, outermost = loops_around(frames)[0]
        training = *_lines_of(frames[: frames.index(running)]), outermost.lineno
        self.position = self._fits + len(self._loop_trainings - {training})
        if self._is_at(frames):
            return True
        later = Later(frames, self.later_cells)
        if only_assigns and (later.fit() or later.loop()):
            return False
        self._loop_trainings.add(training)
        if isinstance(self.wanted, int) and later.fit():
            self._other_use = f"A fit was to follow the loop at {place(*header)}, but none ran."
            self._remarks.append(f"The loop at {place(*header)} has run in full.")
            return False
        if self._is_due():
            return True
        self._let_pass(can_skip)
        self._loops[header] = can_skip and self.skipper is not None
        return False

    def _caught(self, loop: RunningLoop) -> Caught:
        taken = extraction.take(loop)
        remarks = [*taken.remarks, *self._remarks_on(loop.frames)]
        found = FoundLoop(loop.site, taken.lines, loop.node)
        return Caught(taken.model, (), taken.arguments, remarks, taken.left_out, found)

    def call_graph(self, function: Any) -> None:
        """Note the call of a tf.function, which may be a training step."""
        frames = self._new_call("graph") if tf.executing_eagerly() else []
        if frames and Reach({"graph": function}).differentiates:
            self._consider_step(frames)

    def open_tape(self) -> None:
        if tf.executing_eagerly() and (frames := self._new_call("tape")):
            self._consider_step(frames)

    def _consider_step(self, frames: list[Running]) -> None:
        """Take the loop around a gradient if it is the wanted one. Nothing has learnt in it yet."""
        if self._is_in_known_loop(frames):
            return
        loop = running_loop.around_step(frames)
        if not loop:
            where = place(frames[-1].site.file, frames[-1].site.line)
            self._other_use = f"The gradient at {where} is in no loop that updates variables."
        elif self._is_wanted_loop(frames, (loop.site.file, loop.site.line), can_skip=False):
            self.end(lambda: self._caught(_with_short_steps(loop, frames)))

    def _is_in_known_loop(self, frames: list[Running]) -> bool:
        return any(header in self._loops for header in _headers_around(frames))

    def update(self, by_keras: bool = False) -> None:
        """Note that a variable learns outside any fit, perhaps through `train_on_batch`.

        A loop that could be taken has been met before, so this training gives no step.
        """
        frames = self._new_call("update")
        if not frames or self._is_in_known_loop(frames):
            return
        loops = loops_around(frames)
        where = place(frames[-1].site.file, frames[-1].site.line)
        reason = f"The update at {where} is in no Python loop that could be taken. {OWN_STEP}"
        if by_keras:
            reason = f"It trains by `train_on_batch`, at {where}. {OWN_STEP}"
        if loops:
            running, loop = loops[0]
            if self._is_wanted_loop(frames, (running.site.file, loop.lineno), can_skip=False):
                self._end_without_step(reason)
        elif self._is_at(frames):
            self._end_without_step(reason)
        else:
            self._other_use = reason
            later = Later(frames, self.later_cells)
            if self.wanted == self.count and not (later.fit() or later.loop()):
                self._end_without_step(reason)

    def call_model(self, inputs: Any) -> None:
        """Note that a model is called. Outside a loop, that often only builds it."""
        arrays = (np.ndarray, tf.Tensor)
        has_values = any(isinstance(part, arrays) for part in tf.nest.flatten(inputs))
        if has_values and tf.executing_eagerly():
            self.infer("a model", only_in_loop=True)

    def infer(self, called: str, only_in_loop: bool = False) -> None:
        """Note that a model predicts, and stop there unless a training may follow."""
        if self.wanted != 0 or not (frames := self._new_call(called)):
            return
        where = place(frames[-1].site.file, frames[-1].site.line)
        reason = f"It calls {called} at {where}, and no training was found after that."
        self._other_use = self._other_use or reason
        if only_in_loop and not loops_around(frames):
            return
        if not Later(frames, self.later_cells, repeats=True).may_train():
            self._end_without_step(reason)

    def end_if_used(self) -> None:
        """At the end of code that gave no training, accept it if it did use a model."""
        if self._other_use and self.wanted == 0:
            self._end_without_step(self._other_use)

    def _new_call(self, kind: str) -> list[Running]:
        """Return the user's running calls, or none if they have led here before."""
        frames = self._frames()
        call = kind, *(running.site for running in frames)
        if call in self._examined:
            return []
        self._examined.add(call)
        return frames

    def _end_without_step(self, reason: str) -> NoReturn:
        def refuse() -> NoReturn:
            raise WorkloadError(reason)

        self.end(refuse)


def _with_short_steps(loop: RunningLoop, frames: list[Running]) -> RunningLoop:
    """Return the loop, unless one of its rounds is a long training in itself."""
    for running, inner in loops_around(frames)[len(loop.outer_loops) + 1 :]:
        rounds = rounds_of(inner, space_of(running))
        if not rounds or len(rounds) > _MOST_INNER_ROUNDS:
            where = place(running.site.file, inner.lineno)
            raise refusal(loop, f"has no one step, since it trains both in and around {where}")
    return loop


def _headers_around(frames: list[Running]) -> list[Line]:
    return [(running.site.file, loop.lineno) for running, loop in loops_around(frames)]


def _lines_of(frames: list[Running]) -> list[Line]:
    return [(running.frame.f_code.co_filename, running.frame.f_lineno) for running in frames]
