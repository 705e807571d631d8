"""Watch this process's memory over steps, and tell steady growth from noise and from what levels off."""

import contextlib
import ctypes
import itertools
import math
import sys
import time
import tracemalloc
from collections import Counter
from collections.abc import Iterator
from statistics import fmean, stdev

import psutil

from workbench.capture.origins import is_users
from workbench.questions.debug.record import MemoryTrend

_SAMPLE_SECONDS, _SEGMENTS = 0.05, 6
# Bytes over the stretch that is judged; allocators move by less all the time.
_LEAST_GROWTH = 1_000_000
_PYTHON_BLOCK = 48  # roughly the bytes of a small object, which Python keeps outside the heap
_LEAST_STEPS = 4 * _SEGMENTS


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
    """Bytes in use.

    Without glibc's counts it is the resident memory, which also includes some freed memory.
    """
    try:
        counts = ctypes.CDLL(None).mallinfo2
    except AttributeError:
        return int(psutil.Process().memory_info().rss)
    counts.restype = _HeapCounts
    heap = counts()
    return int(heap.in_use + heap.mapped + sys.getallocatedblocks() * _PYTHON_BLOCK)


class Growth:
    """Call `keep_going` after each step.

    It watches for `seconds`, and up to `longest` while memory grows.
    """

    def __init__(self, seconds: float, longest: float, room: int) -> None:
        self._seconds, self._longest, self._room = seconds, longest, room
        self._samples: list[tuple[int, int, float]] = []  # step, bytes, time
        self.steps = 0

    def keep_going(self, steps: int = 1) -> bool:
        self.steps += steps
        now = time.perf_counter()
        if self._samples and now - self._samples[-1][2] < _SAMPLE_SECONDS:
            return True
        self._samples.append((self.steps, _memory(), now))
        elapsed, grown = now - self._samples[0][2], self._samples[-1][1] - self._samples[0][1]
        if len(self._samples) < _LEAST_STEPS:
            return elapsed < 2 * self._longest and grown < 2 * self._room
        if grown > self._room or elapsed > self._longest:
            return False
        return elapsed < self._seconds or bool((trend := self.trend()) and trend.grows)

    def trend(self) -> MemoryTrend | None:
        """The trend of the second half of the samples, since the first holds the warm-up."""
        from scipy.special import stdtrit

        late = self._samples[len(self._samples) // 2 :]
        if len(late) <= _SEGMENTS:
            return None
        ends = [late[round(index * (len(late) - 1) / _SEGMENTS)] for index in range(_SEGMENTS + 1)]
        slopes = [
            (after[1] - before[1]) / (after[0] - before[0])
            for before, after in itertools.pairwise(ends)
        ]
        slope, steps = fmean(slopes), ends[-1][0] - ends[0][0]
        error = float(stdtrit(_SEGMENTS - 1, 0.975)) * stdev(slopes) / math.sqrt(_SEGMENTS)
        smallest = max(error, _LEAST_GROWTH / steps)
        grows = slope > smallest and fmean(slopes[-2:]) > slope / 3
        per_second = slope * steps / (ends[-1][2] - ends[0][2])
        return MemoryTrend(
            samples=[(step, size) for step, size, _ in self._samples],
            grows=grows,
            per_step=slope,
            interval=(slope - error, slope + error),
            smallest=smallest,
            seconds_left=psutil.virtual_memory().available / per_second if grows else None,
        )


@contextlib.contextmanager
def tracing_allocations(found: list[tuple[str, int]], steps: int) -> Iterator[None]:
    """Trace a block of `steps` steps.

    Add to `found` the user's line, if any, whose allocations outlive the block.
    """
    tracemalloc.start(12)
    try:
        yield
        traces = tracemalloc.take_snapshot().statistics("traceback")
    finally:
        tracemalloc.stop()
    sizes: Counter[tuple[str, int]] = Counter()
    counts: Counter[tuple[str, int]] = Counter()
    for trace in traces:
        if frame := next(
            (frame for frame in reversed(trace.traceback) if is_users(frame.filename)), None
        ):
            sizes[frame.filename, frame.lineno] += trace.size
            counts[frame.filename, frame.lineno] += trace.count
    found += [line for line, _ in sizes.most_common() if counts[line] >= steps / 2][:1]
