"""Place a cache as late as it can stand without freezing augmentation or order, if it fills."""

import ast
import itertools
from collections.abc import Iterator

import keras
import tensorflow as tf

from workbench.capture import effects
from workbench.capture.building import then
from workbench.capture.reading import callee
from workbench.capture.stages import PASSING, Stage, linked
from workbench.protocol.messages import Readback
from workbench.worker.pipeline import behaviour, samples
from workbench.worker.pipeline.variation import why_it_varies
from workbench.worker.script_facts import ScriptFacts

# These stages treat each element alone, so a shuffle or a repeat can move behind them.
_ELEMENTWISE = frozenset(
    {"map", "ragged", "filter", "prefetch", "options", "ignore_errors", "assert_cardinality"}
)
_MOVABLE = frozenset({"shuffle", "repeat"})
_CUTTING = frozenset({"take", "take_while"})  # these stop reading their input
# Stages that are not worth a cache by themselves.
_CHEAP = frozenset(
    {
        "slices",
        "tensors",
        "range",
        "zip",
        "concatenate",
        "prefetch",
        "options",
        "take",
        "skip",
        "assert_cardinality",
    }
)
_SECONDS = 0.1
_ENDLESS_CALLS = frozenset({"cycle", "count", "repeat"})


def with_cache(pipeline: Stage, script: ScriptFacts, readback: Readback) -> Stage:
    if samples.has_stage(pipeline, "cache"):
        return pipeline
    chain = pipeline.chain()
    kept: list[Stage] = []
    moved: list[Stage] = []
    best: tuple[Stage, list[Stage]] | None = None  # what is cached, and the stages after the cache
    reason: str | None = "the data is in memory already"
    for index, stage in enumerate(chain):
        if stage.kind in _MOVABLE:
            moved.append(stage)
            continue
        if moved and stage.kind not in _ELEMENTWISE:
            reason = f"a cache after {stage.name} would freeze the {moved[0].kind} before it"
            break
        kept.append(stage)
        if varying := why_it_varies(linked(kept), script.changing):
            reason = f"{varying}, and a cache after it would repeat the first epoch"
            break
        costly = any(part.kind not in _CHEAP for part in ([stage] if stage.input else stage.walk()))
        # A dataset of datasets cannot be cached.
        if (costly and stage.kind != "window") or (best and stage.kind in _CUTTING):
            best = linked(kept), [*moved, *chain[index + 1 :]]
    if best:
        cached, later = best
        reason = _why_it_never_fills(cached, later, script) or _why_it_is_overwritten(cached, later)
        if not reason:
            return linked([then(cached, "cache"), *later])
    readback.ignored["cache"] = f"nothing can be cached: {reason}"
    return pipeline


def _why_it_never_fills(cached: Stage, later: list[Stage], script: ScriptFacts) -> str | None:
    """Return why the cache would never be read to its end. Only then does TensorFlow keep it."""
    elements = samples.cardinality(cached)
    if elements == tf.data.INFINITE_CARDINALITY:
        return "the data never ends"
    cut = next((index for index, stage in enumerate(later) if stage.kind in _CUTTING), None)
    if cut is None and not script.steps_per_epoch and not any(map(_loops_for_ever, cached.walk())):
        return None  # an epoch is a whole pass
    may_be_endless = elements < 0 and _may_be_endless(cached)
    if may_be_endless and samples.length(samples.without_waits(cached)) is None:
        return "the data never ends, or not within what could be read; a cache would only grow"
    reading = later[:cut]
    # A shuffle reads ahead as many elements as its buffer holds.
    buffer = next(
        (stage.arguments["buffer_size"] for stage in reading if stage.kind == "shuffle"), 0
    )
    if 0 < elements <= buffer:
        return None
    one_pass = samples.without_waits(linked([cached, *samples.one_pass(reading)]))
    if cut is not None:
        taken = later[cut].arguments.get("count", 0)
        whole = samples.length(one_pass)
        if taken != -1 and (whole is None or taken < whole):
            return (
                f"the {later[cut].kind} further on ends each pass early, so a cache before it would"
                " never fill"
            )
    elif script.steps_per_epoch and script.epochs:
        steps = script.steps_per_epoch * script.epochs
        whole = samples.cardinality(one_pass)
        if steps < whole:
            return (
                f"the whole training reads {steps:,} of the {whole:,} batches, so a cache would"
                " only grow"
            )
    return None


def _why_it_is_overwritten(cached: Stage, later: list[Stage]) -> str | None:
    """Return why a later map would change the cached elements.

    A map in Python gets the cache's own memory, unless a stage in between has made new tensors.
    """
    sharing = itertools.takewhile(lambda stage: stage.kind in PASSING | {"map"}, later)
    maps = [stage for stage in sharing if stage.kind == "map"]
    python = next((stage for stage in maps if stage.calls_python), None)
    if python and behaviour.writes_into(cached, maps, _SECONDS):
        return (
            f"the {python.name} writes into its input, and would change the cache in every epoch;"
            " copy that first"
        )
    return None


def _loops_for_ever(stage: Stage) -> bool:
    """Tell whether it is a generator with a `while True` that nothing leaves."""
    return stage.kind == "generator" and any(
        isinstance(node, ast.While)
        and isinstance(node.test, ast.Constant)
        and not any(isinstance(part, ast.Break | ast.Return | ast.Raise) for part in ast.walk(node))
        for node in effects.nodes_in(effects.reach_of(stage.function))
    )


def _may_be_endless(stage: Stage) -> bool:
    if stage.kind == "take":
        return bool(stage.arguments["count"] < 0)
    if stage.kind in {"opaque", "repeat", "random"}:
        return True
    reach = effects.reach_of(stage.function)
    nodes = effects.nodes_in(reach)
    calls_endless = any(callee(call) in _ENDLESS_CALLS for call in behaviour.calls_in(reach))
    if stage.kind == "generator":
        yields = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes)
        loops = any(isinstance(node, ast.While) for node in nodes)
        streams = (Iterator, tf.data.Dataset, keras.utils.PyDataset)
        reads_stream = reach.holds(*streams) or "flow" in str(reach.attributes)
        return calls_endless or loops or reads_stream or not yields
    makes_datasets = stage.kind in {"flat_map", "interleave"}
    return (makes_datasets and calls_endless) or any(map(_may_be_endless, stage.inputs))
