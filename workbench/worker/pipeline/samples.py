"""Small versions of a pipeline, and quick measurements of its stages."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from workbench.capture.building import build, is_large_slices, then
from workbench.capture.stages import ONE_TO_ONE, Stage, linked

_TENSOR_OVERHEAD = 150  # bytes that a buffer spends on each tensor besides its content
_IN_MEMORY = frozenset({"slices", "range", "zip", "take", "skip", "options", "shuffle", "repeat"})
# One stall within a single run would make a cheap stage the costliest.
_LEAST_RUNS = 2
_MOST_RUNS = 6
# Between these values of `busy`, a stage may be either waiting or computing.
_SURELY_WAITING = 0.1
_SURELY_COMPUTING = 0.5


@dataclass(frozen=True)
class Pace:
    """How many elements a stage gave in how long, and whether those were all."""

    elements: int
    seconds: float
    ended: bool
    busy: float  # CPU seconds for each of those seconds; far below 1 if it waits

    def seconds_for(self, elements: float) -> float:
        return self.seconds * elements / max(1, self.elements)


def pace(stage: Stage, seconds: float, most: int = -1) -> Pace:
    """Time ever longer prefixes, until one takes half of `seconds` or has `most` elements."""
    most = most if most > 0 else 2**22
    _pull(stage, 1)  # the first run also instantiates the functions
    _, fixed, fixed_cpu = _pull(stage, 1)
    wanted = min(2 if fixed > seconds / 8 else 8, most)
    while True:
        count, whole, cpu = _pull(stage, wanted)
        took = max(whole - fixed, 1e-6)
        if count < wanted or wanted == most or took > seconds / 2:
            busy = max(0.0, cpu - fixed_cpu) / took
            return Pace(count, took * count / max(1, count - 1), count < wanted, busy)
        # Grow by `whole`, not `took`: that difference can be all noise, and the next prefix would
        # then be far too long.
        wanted = min(most, math.ceil(wanted * min(32, max(2, seconds / whole))))


def undisturbed_pace(stage: Stage, seconds: float) -> Pace:
    """Take the least wall and CPU time of several runs, since a busy machine adds to both."""
    runs: list[Pace] = []
    while True:
        runs.append(pace(stage, seconds))
        fastest = min(runs, key=lambda run: run.seconds_for(1))
        cpu = min(run.busy * run.seconds_for(1) for run in runs)
        busy = cpu / fastest.seconds_for(1) if fastest.elements else fastest.busy
        needed = _MOST_RUNS if _SURELY_WAITING < busy < _SURELY_COMPUTING else _LEAST_RUNS
        if len(runs) >= needed:
            return replace(fastest, busy=busy)


def _pull(stage: Stage, elements: int) -> tuple[int, float, float]:
    """Read up to so many elements. Return their number, the wall seconds and the CPU seconds."""
    # TensorFlow gathers them into a window, since any function that is called for each element
    # costs more than most stages.
    windows = build(stage).take(elements).window(elements)
    started = time.perf_counter()
    cpu = time.process_time()
    window = next(iter(windows), None)
    took = time.perf_counter() - started
    cpu = time.process_time() - cpu
    return 0 if window is None else _window_size(window), took, cpu


def _window_size(window: Any) -> int:
    return int(tf.nest.flatten(window)[0].cardinality())


def cardinality(stage: Stage) -> int:
    """Return the number of elements as tf.data knows it: negative if endless or unknown."""
    return int(build(stage).cardinality())


def has_stage(pipeline: Stage, kind: str) -> bool:
    return any(stage.kind == kind for stage in pipeline.walk())


def filled(cached: Any) -> Any:
    for _ in cached:
        pass
    return cached


def count_all(stage: Stage) -> int:
    """Run a stage to its end, and return the number of its elements."""
    return sum(map(_window_size, build(stage).window(4096)))


def length(stage: Stage, seconds: float = 0.4) -> int | None:
    """Return the number of elements, or None if endless or not counted within `seconds`."""
    known = cardinality(stage)
    if known != tf.data.UNKNOWN_CARDINALITY:
        return known if known >= 0 else None
    if stage.input and stage.kind in ONE_TO_ONE | {"shuffle"}:
        return length(stage.input, seconds)
    if stage.input and stage.kind == "batch":
        rows = length(stage.input, seconds)
        return math.ceil(rows / stage.arguments["batch_size"]) if rows else rows
    count = 0
    size = max(1, pace(stage, 0.02).elements)
    deadline = time.perf_counter() + seconds
    for window in build(stage).window(size):
        count += _window_size(window)
        if time.perf_counter() > deadline:
            return None
    return count


def element_bytes(stage: Stage) -> float:
    """Estimate from the first few elements what one costs in a buffer."""
    sizes = []
    deadline = time.perf_counter() + 0.05
    for element in build(stage).take(16):
        parts = tf.nest.flatten(element, expand_composites=True)
        sizes.append(
            sum(len(tf.io.serialize_tensor(part).numpy()) + _TENSOR_OVERHEAD for part in parts)
        )
        if time.perf_counter() > deadline:
            break
    return sum(sizes) / max(1, len(sizes))


def may_fill_slowly(stage: Stage) -> bool:
    if stage.kind != "shuffle" or stage.input is None:
        return False
    plain = all(
        part.kind in _IN_MEMORY and not is_large_slices(part) for part in stage.input.walk()
    )
    return not plain or stage.arguments["buffer_size"] > 100_000


def without_waits(pipeline: Stage) -> Stage:
    """Remove the caches and the slow shuffles, so that the first batch comes at once."""

    def skipped(stage: Stage) -> Stage:
        if stage.input and (stage.kind == "cache" or may_fill_slowly(stage)):
            return stage.input
        return stage

    return pipeline.rewritten(skipped)


def one_pass(stages: list[Stage]) -> list[Stage]:
    """Remove the stages that count or repeat elements, which mean nothing on a prefix."""
    return [
        stage
        for stage in stages
        if stage.kind not in {"repeat", "take", "skip", "assert_cardinality"}
    ]


def miniature(upstream: Stage, chain: list[Stage], elements: int, share: float) -> Stage:
    """Return `chain` on the first `elements` of `upstream`, with shuffles scaled by `share`."""

    def scaled(stage: Stage) -> Stage:
        size = stage.arguments["buffer_size"] if stage.kind == "shuffle" else 0
        return stage.changed(buffer_size=math.ceil(size * share)) if size > 0 else stage

    return linked([then(upstream, "take", count=elements), *map(scaled, one_pass(chain))])
