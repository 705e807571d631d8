"""What the stages of the data cost, and what is wrong with them."""

import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from workbench.capture.building import build
from workbench.capture.origins import line_of, place, position
from workbench.capture.stages import Stage, batch_stages
from workbench.protocol.job import Job
from workbench.questions.diagnose.calls import InspectData, Inspection, StageCost
from workbench.questions.diagnose.worker.stage_costs import StageCosts
from workbench.questions.diagnose.worker.waste import waste
from workbench.results.context import Located
from workbench.results.finding import Finding, FindingKind
from workbench.results.step_times import LayerTime, StageTime
from workbench.worker.feed import data_source
from workbench.worker.pipeline import samples
from workbench.worker.pipeline.variation import random_stage
from workbench.worker.setup import Setup

_LARGE_BUFFER = 200_000_000
_SHAPE_BATCHES, _SHAPE_SECONDS = 64, 1.5


@InspectData.handler
def inspect_data(job: Job[Inspection], call: InspectData) -> Inspection:
    setup = Setup(job.workload, job.config).apply()
    origins = job.workload.origins
    where = position(line_of(*origins.compile[-1:], origins.fit))
    model = LayerTime(name=setup.model.name, type="model", forward=None, backward=None, **where)
    findings = _recompiling(setup) if call.xla else []
    if pipeline := setup.pipeline:
        findings += [*_caches_after_random(pipeline), *_large_shuffles(pipeline)]
        costs = StageCosts(pipeline, call.split.step).costs
    else:
        costs = [_source_cost(setup, call.split.input_alone or call.split.input)]
    x = (setup.own_validation or {}).get("x")
    sites = [stage.site for stage in batch_stages(x)] if isinstance(x, Stage) else []
    return Inspection(
        model, costs, findings, waste(setup), Located(**position(line_of(*sites, origins.fit)))
    )


def _source_cost(setup: Setup, seconds: float) -> StageCost:
    name, kind, where = data_source(setup.arguments["x"], setup.workload.origins)
    batches = iter(setup.quick_batches())
    cpu, wall = time.process_time(), time.perf_counter()
    while next(batches, None) is not None and time.perf_counter() - wall < 0.3:
        pass
    busy = (time.process_time() - cpu) / (time.perf_counter() - wall)
    return StageCost(
        StageTime(name=name, kind=kind, seconds=seconds, **position(where)), kind != "arrays", busy
    )


def _at(stage: Stage) -> str:
    return stage.name + (f" ({place(*stage.location)})" if stage.location else "")


def _warning(
    kind: FindingKind, name: str, where: tuple[str, int] | None, message: str, change: str = ""
) -> Finding:
    return Finding(
        kind=kind, severity="warning", name=name, **position(where), message=message, change=change
    )


def _caches_after_random(pipeline: Stage) -> Iterator[Finding]:
    for cache in (stage for stage in pipeline.walk() if stage.kind == "cache" and stage.input):
        chain = cache.chain()[:-1]
        # A shuffle of single examples, cached and shuffled again, loses nothing.
        shuffled_again = any(
            stage.kind == "shuffle" and cache in stage.chain() for stage in pipeline.walk()
        )
        random = [culprit for stage in chain if (culprit := random_stage(stage))]
        random = [
            s
            for s in random
            if s.kind != "shuffle" or (s.arguments["reshuffle_each_iteration"] is not False)
        ]
        random = sorted(random, key=lambda stage: stage.kind == "shuffle")
        if not random or (random[0].kind == "shuffle" and shuffled_again):
            continue
        culprit = random[0]
        repeated = "order" if culprit.kind == "shuffle" else "random draws"
        problem = (
            f"The {_at(cache)} follows the {_at(culprit)}, so every epoch repeats the first one's"
            f" {repeated}."
        )
        change = f".cache().{culprit.kind}({culprit.label if culprit.function else '...'})"
        message = f"{problem} Move the cache before it."
        yield _warning("cache_after_random", culprit.label, culprit.location, message, change)


def _large_shuffles(pipeline: Stage) -> Iterator[Finding]:
    for stage in pipeline.walk():
        # The buffer of a shuffle right after a cache only points into that cache.
        if stage.kind != "shuffle" or stage.input is None or stage.input.kind == "cache":
            continue
        upstream, size = samples.without_waits(stage.input), stage.arguments["buffer_size"]
        each = samples.element_bytes(upstream)
        if 0 < size * each < _LARGE_BUFFER:
            continue
        elements = min(
            [count for count in (size, samples.length(upstream) or 0) if count > 0], default=0
        )
        if elements * each < _LARGE_BUFFER:
            continue
        maps = [part for part in upstream.chain() if part.kind == "map" and part.input]
        smaller = next(
            (part for part in maps if part.input and samples.element_bytes(part.input) < each / 4),
            None,
        )
        fitting = max(2, int(float(f"{_LARGE_BUFFER / 2 / each:.1g}")))
        remedy = (
            f"Shuffle before the {_at(smaller)}, where elements are small"
            if smaller
            else "Use a smaller buffer"
        )
        held = f"{elements:,} elements of {each / 1e3:,.0f} kB: {elements * each / 1e6:,.0f} MB"
        change = f".shuffle({elements}).map({smaller.label})" if smaller else f".shuffle({fitting})"
        yield _warning(
            "shuffle_memory",
            "shuffle",
            stage.location,
            f"The {_at(stage)} holds {held}. {remedy}.",
            change,
        )


def _recompiling(setup: Setup) -> list[Finding]:
    shapes, deadline = [], time.perf_counter() + _SHAPE_SECONDS
    for batch in setup.quick_batches().take(_SHAPE_BATCHES):
        shapes.append(
            str(
                [
                    getattr(part, "shape", None)
                    for part in tf.nest.flatten(batch, expand_composites=True)
                ]
            )
        )
        if len(shapes) >= 8 and time.perf_counter() > deadline:
            break
    if len(set(shapes)) < max(4, len(shapes) / 8):
        return []
    if pipeline := setup.pipeline:
        stage = next(
            (stage for stage in pipeline.chain() if _has_free_length(build(stage).element_spec)),
            pipeline,
        )
        name, where = stage.label, stage.location
    else:
        name, _, where = data_source(setup.arguments["x"], setup.workload.origins)
    source = f"`{name}` ({place(*where)})" if where else f"`{name}`"
    message = (
        f"XLA compiles the step again for each new shape, and {len(shapes)} batches from {source}"
        f" came in {len(set(shapes))} shapes. Until it has seen them all, that is most of the time."
        " Turn XLA off, or pad to a few fixed lengths."
    )
    return [_warning("recompiling", name, where, message)]


def _has_free_length(spec: Any) -> bool:
    shapes = [part.shape for part in tf.nest.flatten(spec) if isinstance(part, tf.TensorSpec)]
    return any(
        shape.rank is None or not shape[1:].is_fully_defined()
        for shape in shapes
        if shape.rank != 0
    )
