"""What each stage of a pipeline costs a step, by running it alone on a sample of its input."""

import math
from dataclasses import dataclass

import tensorflow as tf

from workbench.capture.building import build, source, then
from workbench.capture.origins import position
from workbench.capture.stages import ONE_TO_ONE, PASSING, Stage
from workbench.questions.diagnose.calls import StageCost
from workbench.results.step_times import StageTime
from workbench.worker.pipeline import samples
from workbench.worker.pipeline.variation import random_stage
from workbench.worker.rewrites.batching import require_same_on_batches
from workbench.worker.rewrites.pooling import python_call
from workbench.worker.rewrites.proof import Unproven

_SECONDS = 0.12
_SAMPLE_ELEMENTS = 256
_SAMPLE_BYTES = 50_000_000
_CACHES = {"cache", "snapshot"}
_SUPPLY = 200_000  # elements; finite, so that a filter which passes none of the sample ends
_FREE = PASSING - {"filter", "cache", "snapshot"}


@dataclass(frozen=True)
class _Sample:
    stage: Stage
    elements: int

    @property
    def supply(self) -> Stage:
        return then(self.stage, "repeat", count=math.ceil(_SUPPLY / max(1, self.elements)))


@dataclass(frozen=True)
class _Alone:
    seconds: float  # for each element that the stage gives
    busy: float  # CPU seconds for each second that it ran
    inputs: float  # the elements that it reads for each that it gives


class StageCosts:
    def __init__(self, pipeline: Stage, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self._samples: dict[Stage, _Sample] = {}
        self._alone: dict[Stage, _Alone] = {}
        self._sample(pipeline)
        self.costs = self._per_step(pipeline, 1.0, None)

    def _sample(self, stage: Stage) -> _Sample:
        if stage not in self._samples:
            if stage.input and stage.kind in _FREE:
                self._samples[stage] = self._sample(stage.input)
            elif stage.input and stage.kind in _CACHES:
                # What precedes it runs in the first epoch alone.
                upstream = samples.without_waits(stage.input)
                pace = samples.pace(upstream, _SECONDS, _SAMPLE_ELEMENTS)
                self._samples[stage] = _cached_sample(upstream, pace.elements)
            else:
                self._samples[stage] = self._measure(stage)
        return self._samples[stage]

    def _measure(self, stage: Stage) -> _Sample:
        alone = stage.with_inputs(lambda branch: self._sample(branch).supply)
        pace = samples.undisturbed_pace(alone, _SECONDS)
        if not pace.elements:
            return _cached_sample(samples.without_waits(stage), 4)
        inputs = 1.0
        if stage.kind == "batch":
            inputs = stage.arguments["batch_size"]
        elif stage.input and stage.kind not in ONE_TO_ONE:
            given = self._sample(stage.input)
            once = then(stage.after(given.stage), "take", count=2 * pace.elements)
            inputs = given.elements / max(1, samples.count_all(once))
        self._alone[stage] = _Alone(pace.seconds_for(1), pace.busy, inputs)
        return _cached_sample(alone, pace.elements)

    def _per_step(self, stage: Stage, elements: float, batch: Stage | None) -> list[StageCost]:
        """Return the costs of this stage and those before it, if a step takes `elements` of it.

        `batch` is the later stage that a map could be moved after.
        """
        if stage.kind in _CACHES:
            return []
        alone = self._alone.get(stage)
        later_batch = None
        if stage.kind == "batch":
            later_batch = stage
        elif stage.kind in _FREE | ONE_TO_ONE:
            later_batch = batch
        taken = elements * alone.inputs if alone else elements
        costs = [cost for each in stage.inputs for cost in self._per_step(each, taken, later_batch)]
        if not alone:
            return costs
        seconds = alone.seconds * elements
        gain = None
        if stage.kind == "map" and batch and seconds > 0.1 * self._step_seconds:
            gain = self._batched_gain(stage, batch)
        timed = StageTime(
            name=stage.label, kind=stage.kind, seconds=seconds, **position(stage.location)
        )
        python = stage.calls_python or stage.kind == "generator"
        is_random = python and any(map(self._is_random, stage.walk()))
        own = StageCost(timed, python, alone.busy, elements, is_random, _python_name(stage), gain)
        return [*costs, own]

    def _is_random(self, stage: Stage) -> bool:
        """Return whether the stage itself draws values. A shuffle only orders them."""
        if stage.kind in _FREE | _CACHES:
            return False
        on_samples = stage.with_inputs(lambda branch: self._sample(branch).stage)
        return random_stage(on_samples) is not None

    def _batched_gain(self, stage: Stage, batch: Stage) -> float | None:
        """Return a map's speed-up after the batch stage, or None if its results differ there."""
        assert stage.input
        supply = self._sample(stage.input).supply
        try:
            require_same_on_batches(stage.after(supply))
        except Unproven:  # as for most functions that are written for one example
            return None
        by_example = samples.undisturbed_pace(batch.after(stage.after(supply)), _SECONDS)
        by_batch = samples.undisturbed_pace(stage.after(batch.after(supply)), _SECONDS)
        return by_example.seconds_for(1) / by_batch.seconds_for(1)


def _python_name(stage: Stage) -> str:
    if stage.kind != "map" or not stage.calls_python:
        return ""
    try:
        return str(getattr(python_call(stage).function, "__name__", "")).removeprefix("<lambda>")
    except Unproven:
        return ""


def _cached_sample(stage: Stage, elements: int) -> _Sample:
    try:
        element_bytes = samples.element_bytes(then(stage, "take", count=1))
        most = min(_SAMPLE_ELEMENTS, math.ceil(_SAMPLE_BYTES / max(1, element_bytes)))
        held = source(build(stage).take(max(1, min(elements, most))).cache(), "cached")
        return _Sample(held, samples.count_all(held))
    except (tf.errors.OpError, TypeError, ValueError):
        # Windows are datasets, which cannot be cached.
        return _Sample(then(stage, "take", count=_SAMPLE_ELEMENTS), _SAMPLE_ELEMENTS)
