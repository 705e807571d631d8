"""Watch this process's memory, and tell steady growth from noise and from what levels off."""

import ctypes
import itertools
import math
import sys
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable
from statistics import fmean, stdev
from typing import NamedTuple

import psutil

from workbench.capture.origins import is_users
from workbench.protocol.rules import Where
from workbench.questions.diagnose.record import MemoryTrend

_SAMPLE_SECONDS = 0.05
_SEGMENTS = 6
_TRACED_STEPS = 20
# Bytes over the stretch that is judged; allocators move by less all the time.
_LEAST_GROWTH = 1_000_000
_PYTHON_BLOCK = 48  # roughly the bytes of a small object, which Python keeps outside the heap
_LEAST_SAMPLES = 4 * _SEGMENTS


class _HeapCounts(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("unused", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("others", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("rest", ctypes.c_size_t * 2),
    )


def _memory() -> int:
    """Return the bytes in use.

    Without glibc's counts it is the resident memory, which also includes some freed memory.
    """
    try:
        counts = ctypes.CDLL(None).mallinfo2
    except AttributeError:
        return int(psutil.Process().memory_info().rss)
    counts.restype = _HeapCounts
    heap = counts()
    return int(heap.in_use + heap.mapped + sys.getallocatedblocks() * _PYTHON_BLOCK)


class _Sample(NamedTuple):
    step: int
    memory: int
    time: float


class Growth:
    """Call `keep_going` after each step.

    It watches for `seconds`, and up to `longest` while memory grows, by at most `room` bytes.
    """

    def __init__(self, seconds: float, longest: float, room: int) -> None:
        self._seconds = seconds
        self._longest = longest
        self._room = room
        self._samples: list[_Sample] = []
        self.steps = 0

    def keep_going(self, steps: int = 1) -> bool:
        samples = self._samples
        self.steps += steps
        now = time.perf_counter()
        if samples and now - samples[-1].time < _SAMPLE_SECONDS:
            return True
        samples.append(_Sample(self.steps, _memory(), now))
        elapsed = now - samples[0].time
        grown = samples[-1].memory - samples[0].memory
        if len(samples) < _LEAST_SAMPLES:
            return elapsed < 2 * self._longest and grown < 2 * self._room
        if grown > self._room or elapsed > self._longest:
            return False
        if elapsed < self._seconds:
            return True
        trend = self.trend()
        return trend is not None and trend.grows

    def trend(self) -> MemoryTrend | None:
        """Return the trend of the second half of the samples, since the first holds the warm-up."""
        from scipy.special import stdtrit

        late = self._samples[len(self._samples) // 2 :]
        if len(late) <= _SEGMENTS:
            return None
        ends = [late[round(index * (len(late) - 1) / _SEGMENTS)] for index in range(_SEGMENTS + 1)]
        slopes = [
            (after.memory - before.memory) / (after.step - before.step)
            for before, after in itertools.pairwise(ends)
        ]
        slope = fmean(slopes)
        steps = late[-1].step - late[0].step
        error = float(stdtrit(_SEGMENTS - 1, 0.975)) * stdev(slopes) / math.sqrt(_SEGMENTS)
        smallest = max(error, _LEAST_GROWTH / steps)
        levels_off = fmean(slopes[-2:]) <= slope / 3
        grows = slope > smallest and not levels_off
        per_second = slope * steps / (late[-1].time - late[0].time)
        return MemoryTrend(
            samples=[(each.step, each.memory) for each in self._samples],
            grows=grows,
            per_step=slope,
            interval=(slope - error, slope + error),
            smallest=smallest,
            seconds_left=psutil.virtual_memory().available / per_second if grows else None,
        )


def allocating_line(run: Callable[[Callable[[int], bool]], None]) -> Where:
    """Return the user's line, if any, whose allocations in most steps of `run` are kept."""
    steps = itertools.count()
    tracemalloc.start(12)
    try:
        run(lambda _: next(steps) < _TRACED_STEPS)
        traces = tracemalloc.take_snapshot().statistics("traceback")
    finally:
        tracemalloc.stop()
    sizes: Counter[tuple[str, int]] = Counter()
    counts: Counter[tuple[str, int]] = Counter()
    for trace in traces:
        frames = [frame for frame in trace.traceback if is_users(frame.filename)]
        if frames:
            line = (frames[-1].filename, frames[-1].lineno)
            sizes[line] += trace.size
            counts[line] += trace.count
    return next(
        (line for line, _ in sizes.most_common() if counts[line] >= _TRACED_STEPS / 2), None
    )
