"""Time one short turn so that its speed is that of a long run.

A short epoch is timed whole: at its end nothing is in flight, so stopping there changes nothing. A
long one is timed in windows of steps, and each window is charged its share of what an epoch costs
to start.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from workbench.protocol.messages import Turn
from workbench.worker.loop import Controller, Counters, Loop

TURN_SECONDS = 0.1
SHORT_EPOCH = 0.35
_SETTLE_SECONDS = 0.02
_PILOT_SECONDS = 0.05
_RETRACES = 2  # after so many, Keras has one graph for all shapes
_LONGEST_WINDOW = 3.0

# Sends a turn to the kernel; with True, it then pauses until the next turn.
Report = Callable[[Turn, bool], None]
Correction = Callable[[Turn], Turn]  # from the timing of a miniature epoch to that of the real one


@dataclass(frozen=True)
class Pilot:
    turn: Turn  # the steps after the first
    step_seconds: float
    start_seconds: float  # what the first step took beyond the others
    ended: bool  # the whole epoch is over


def pilot(loop: Loop) -> Controller[Pilot]:
    """Time the first steps of an epoch, for a rough estimate."""
    start = loop.mark()
    traced = len(loop.tracing_seconds)
    yield
    opened = first = loop.mark()
    # A new shape is traced once, which is no part of what an epoch costs to start, nor of a step.
    opening = 0.0 if loop.tracing_seconds[traced:] else opened.time - start.time
    traced = len(loop.tracing_seconds)
    restarts = 0
    while not (ended := (yield)):
        if loop.tracing_seconds[traced:] and restarts < _RETRACES:
            first = loop.mark()
            traced = len(loop.tracing_seconds)
            restarts += 1
        elif time.perf_counter() - first.time >= _PILOT_SECONDS:
            break
    last = loop.mark()
    if last.steps == first.steps:  # an epoch of one call
        whole = last.since(start)
        return Pilot(whole, whole.seconds / (last.steps - start.steps), 0.0, ended)
    step = (last.time - first.time) / (last.steps - first.steps)
    start_seconds = max(0.0, opening - step * (opened.steps - start.steps))
    return Pilot(last.since(first), step, start_seconds, ended)


def one_call() -> Controller[None]:
    while (yield):
        pass


def for_ever() -> Controller[None]:
    while True:
        yield


def finish_epoch() -> Controller[None]:
    while not (yield):
        pass


def whole_epochs(loop: Loop, seconds: float = 0) -> Controller[Turn]:
    """Time whole epochs, from the start of one, until at least `seconds` have passed."""
    start = loop.mark()
    while True:
        yield from finish_epoch()
        if time.perf_counter() - start.time >= seconds:
            return loop.mark().since(start)


@dataclass
class Windows:
    """Times turns within long epochs."""

    loop: Loop
    steps_per_epoch: int | None  # None while unknown, and for endless data
    epoch_starts: list[float]
    step_seconds: float
    epoch_began: Counters
    may_wait: bool  # the data may wait on something outside the process, such as a disk
    longest_wait: float = 0.0
    _waits: list[float] = field(default_factory=list)

    def turn(self) -> Controller[Turn]:
        if self.may_wait:
            # Reads that were waiting when the worker stopped have finished for free, so steps are
            # dropped until it waits again.
            yield from self._steps(max(_SETTLE_SECONDS, 0.9 * self.longest_wait))
        elif self.step_seconds * self.loop.model.steps_per_execution < TURN_SECONDS / 2:
            # The CPU's caches need a moment to warm up. A long step makes up for that by itself.
            yield from self._steps(_SETTLE_SECONDS)
        seconds = TURN_SECONDS
        # Where batches arrive in waves, a window must span several.
        if self.may_wait and self.longest_wait > 2 * statistics.median(self._waits):
            seconds = min(max(TURN_SECONDS, 2.5 * self.longest_wait), _LONGEST_WINDOW)
        for _ in range(2):
            traces = self.loop.traces
            window, steps = yield from self._steps(seconds)
            # A short last batch is traced once; that is no part of later epochs.
            if traces == self.loop.traces:
                break
        self.longest_wait = max(self._waits)
        self.step_seconds = window.seconds / steps
        share = steps / self.steps_per_epoch if self.steps_per_epoch else 0.0
        return Turn(window.examples, window.seconds + statistics.median(self.epoch_starts) * share)

    def _steps(self, seconds: float) -> Controller[tuple[Turn, int]]:
        """Run for `seconds`, leaving out the time from an epoch's last step to the next's first."""
        examples = steps = 0
        elapsed = 0.0
        self._waits = []
        start = self.loop.mark()
        previous = start.time
        while True:
            epoch_ended = yield
            if not epoch_ended:
                now = time.perf_counter()
                self._waits.append(now - previous)
                previous = now
                if elapsed + now - start.time < seconds:
                    continue
            end = self.loop.mark()
            examples += end.examples - start.examples
            steps += end.steps - start.steps
            if not epoch_ended:
                return Turn(examples, elapsed + end.time - start.time), steps
            elapsed += previous - start.time
            self.steps_per_epoch = end.steps - self.epoch_began.steps
            self.epoch_began = end
            yield
            start = self.loop.mark()
            in_steps = self.step_seconds * (start.steps - end.steps)
            self.epoch_starts.append(max(0.0, start.time - previous - in_steps))
            previous = start.time


def take_turns(
    loop: Loop, steps_per_epoch: int | None, may_wait: bool, report: Report
) -> Controller[None]:
    """Report a rough number, then take one turn for each resume, for ever."""
    began = loop.mark()
    first = yield from pilot(loop)
    report(first.turn, False)
    ended = first.ended
    if not steps_per_epoch:  # only running on tells whether the epoch is short
        while not ended and time.perf_counter() - began.time < SHORT_EPOCH:
            ended = yield
    elif not ended:
        calls = steps_per_epoch / loop.model.steps_per_execution
        seconds = steps_per_epoch * first.step_seconds
        # Windows on an epoch of a few calls would fall on the same ones each time.
        if seconds < SHORT_EPOCH or calls <= 3 or (calls <= 8 and seconds < 1):
            yield from finish_epoch()
            ended = True
    if ended:
        yield from _take_epoch_turns(loop, first.turn, report)
    windows = Windows(
        loop, steps_per_epoch, [first.start_seconds], first.step_seconds, began, may_wait
    )
    turn = (yield from windows.turn()) if may_wait else first.turn  # this turn measures the waits
    while True:
        report(turn, True)
        turn = yield from windows.turn()


def _take_epoch_turns(loop: Loop, turn: Turn, report: Report) -> Controller[None]:
    """Report `turn`, then take turns of whole epochs, starting at an epoch's end."""
    while True:
        report(turn, True)
        turn = yield from whole_epochs(loop)
        if turn.seconds < TURN_SECONDS:
            # As in a window, the first moment after a resume only warms the CPU's caches.
            first = turn if turn.seconds > 2 * _SETTLE_SECONDS else Turn(0, 0)
            rest = yield from whole_epochs(loop, TURN_SECONDS - first.seconds)
            turn = Turn(first.examples + rest.examples, first.seconds + rest.seconds)


def take_miniature_turns(loop: Loop, report: Report, corrected: Correction) -> Controller[None]:
    """Take turns of one miniature epoch each, scaled up to the real epoch."""
    while True:
        turn = yield from whole_epochs(loop)
        report(corrected(turn), True)
