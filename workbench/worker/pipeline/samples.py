"""Small versions of a pipeline, and quick measurements of its stages."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from workbench.capture.building import build, is_large_slices, source, then
from workbench.capture.stages import ONE_TO_ONE, Stage, linked

_TENSOR_OVERHEAD = 150  # bytes that a buffer spends on each tensor besides its content
_IN_MEMORY = frozenset({"slices", "range", "zip", "take", "skip", "options", "shuffle", "repeat"})
# One stall within a single run would make a cheap stage the costliest.
_LEAST_RUNS, _MOST_RUNS = 2, 6
_UNCLEAR_BUSY = 0.1, 0.5  # values of `busy` at which a stage may be waiting or computing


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
    """Run ever longer prefixes of a stage, until one takes a good part of `seconds` or has `most` elements."""
    most = most if most > 0 else 2**22
    _pull(stage, 1)  # the first run also instantiates the functions
    _, fixed, fixed_cpu = _pull(stage, 1)
    wanted = min(2 if fixed > seconds / 8 else 8, most)
    while True:
        count, whole, cpu = _pull(stage, wanted)
        took = max(whole - fixed, 1e-6)
        if count < wanted or wanted == most or took > seconds / 2:
            return Pace(
                count,
                took * count / max(1, count - 1),
                count < wanted,
                max(0.0, cpu - fixed_cpu) / took,
            )
        # Grow by `whole`, not `took`: that difference can be all noise, and the next prefix would
        # then be far too long.
        wanted = min(most, math.ceil(wanted * min(32, max(2, seconds / whole))))


def undisturbed_pace(stage: Stage, seconds: float) -> Pace:
    """The pace with the least wall time and the least CPU time of several runs, since a busy machine adds to both."""
    runs: list[Pace] = []
    while True:
        runs.append(pace(stage, seconds))
        fastest = min(runs, key=lambda run: run.seconds_for(1))
        cpu = min(run.busy * run.seconds_for(1) for run in runs)
        busy = cpu / fastest.seconds_for(1) if fastest.elements else fastest.busy
        if len(runs) >= (_MOST_RUNS if _UNCLEAR_BUSY[0] < busy < _UNCLEAR_BUSY[1] else _LEAST_RUNS):
            return replace(fastest, busy=busy)


def _pull(stage: Stage, elements: int) -> tuple[int, float, float]:
    """Read up to `elements` elements.

    Returns their number, the wall seconds and the CPU seconds.
    """
    # Gathered into a window within TensorFlow, since any function called for each element costs
    # more than most stages.
    windows = build(stage).take(elements).window(elements)
    started, cpu = time.perf_counter(), time.process_time()
    window = next(iter(windows), None)
    took, cpu = time.perf_counter() - started, time.process_time() - cpu
    return 0 if window is None else int(tf.nest.flatten(window)[0].cardinality()), took, cpu


def held(stage: Stage, elements: int) -> Stage:
    """The first elements of a stage, in memory, so that each pass gives the same ones."""
    return source(filled(build(stage).take(elements).cache()), "cached")


def filled(cached: Any) -> Any:
    for _ in cached:
        pass
    return cached


def count_all(stage: Stage) -> int:
    """Run a stage to its end."""
    return sum(
        int(tf.nest.flatten(window)[0].cardinality()) for window in build(stage).window(4096)
    )


def length(stage: Stage, seconds: float = 0.4) -> int | None:
    """The number of elements, if it is known or the source can be counted quickly.

    None if endless.
    """
    cardinality = int(build(stage).cardinality())
    if cardinality != tf.data.UNKNOWN_CARDINALITY:
        return cardinality if cardinality >= 0 else None
    if stage.input and stage.kind in ONE_TO_ONE | {"shuffle"}:
        return length(stage.input, seconds)
    if stage.input and stage.kind == "batch":
        rows = length(stage.input, seconds)
        return rows and math.ceil(rows / stage.arguments["batch_size"])
    count, size, deadline = 0, max(1, pace(stage, 0.02).elements), time.perf_counter() + seconds
    for window in build(stage).window(size):
        count += int(tf.nest.flatten(window)[0].cardinality())
        if time.perf_counter() > deadline:
            return None
    return count


def element_bytes(stage: Stage) -> float:
    """What an element costs in a buffer, from the first few."""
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
    upstream = list(stage.input.walk())
    plain = all(part.kind in _IN_MEMORY and not is_large_slices(part) for part in upstream)
    return not plain or stage.arguments["buffer_size"] > 100_000


def without_waits(pipeline: Stage) -> Stage:
    """The pipeline without caches and slow shuffles, so that its first batch comes at once."""
    return pipeline.rewritten(
        lambda stage: (
            stage.input
            if stage.input and (stage.kind == "cache" or may_fill_slowly(stage))
            else stage
        )
    )


def one_pass(stages: list[Stage]) -> list[Stage]:
    """The stages without those that count or repeat elements, which mean nothing on a prefix."""
    return [
        stage
        for stage in stages
        if stage.kind not in {"repeat", "take", "skip", "assert_cardinality"}
    ]


def miniature(chain: list[Stage], index: int, elements: int, share: float) -> Stage:
    """A short epoch: the first `elements` that reach `chain[index]`, with later shuffles scaled by `share`."""

    def scaled(stage: Stage) -> Stage:
        size = stage.arguments["buffer_size"] if stage.kind == "shuffle" else 0
        return stage.changed(buffer_size=math.ceil(size * share)) if size > 0 else stage

    return linked(
        [then(chain[index - 1], "take", count=elements), *map(scaled, one_pass(chain[index:]))]
    )
