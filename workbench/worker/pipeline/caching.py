"""Place a cache as late as it can stand without freezing augmentation or order."""

import pickle
import random
import re
import time
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.capture.building import build, source, then
from workbench.capture.stages import Stage, linked, without
from workbench.protocol.messages import Readback

# Stateful operations that give the same result each time.
_REPEATABLE = re.compile(
    r"Assert|Print(V2)?|Read(File|VariableOp)|ResourceGather(Nd)?|VariableShape|Lookup\w*(Find|Size)\w*|HashTable\w*"
    r"|If|While|Case|StatefulPartitionedCall|CheckNumerics\w*|MatchingFiles|(?!Shuffle|Random)\w*Dataset(V\d)?"
    r"|\w*PyFunc\w*"  # tested by `_differs_between_runs` instead
)
# These stages treat each element alone, so a shuffle or a repeat can move behind them.
_ELEMENTWISE = frozenset({"map", "ragged", "filter", "prefetch", "options", "ignore_errors", "assert_cardinality"})
_MOVABLE = frozenset({"shuffle", "repeat"})
# Stages that are not worth a cache by themselves.
_CHEAP = frozenset(
    {"slices", "tensors", "range", "zip", "concatenate", "prefetch", "options", "take", "skip", "assert_cardinality"}
)
_SAMPLE_ELEMENTS, _SAMPLE_SECONDS = 32, 0.3


def with_cache(pipeline: Stage, readback: Readback) -> Stage:
    if any(stage.kind == "cache" for stage in pipeline.walk()):
        return pipeline
    chain = pipeline.chain()
    kept: list[Stage] = []
    moved: list[Stage] = []
    best, obstacle, endless = None, "", False
    for index, stage in enumerate(chain):
        if stage.kind in _MOVABLE:
            moved.append(stage)
            continue
        if moved and stage.kind not in _ELEMENTWISE:
            obstacle = f"a cache after {stage.name} would freeze the {moved[0].kind} before it"
            break
        kept.append(stage)
        if culprit := random_stage(linked(kept)):
            obstacle = f"the {culprit.name} is random, and a cache after it would repeat one draw in every epoch"
            break
        costly = any(part.kind not in _CHEAP for part in ([stage] if stage.input else stage.walk()))
        if costly and stage.kind != "window":  # a dataset of datasets cannot be cached
            best = [*kept, then(stage, "cache"), *moved, *chain[index + 1 :]]
            endless = build(linked(kept)).cardinality() == tf.data.INFINITE_CARDINALITY
    if best is None or endless:
        reason = "the data never ends" if endless else obstacle or "the data is in memory already"
        readback.ignored["cache"] = f"nothing can be cached: {reason}"
        return pipeline
    return linked(best)


def random_stage(last: Stage) -> Stage | None:
    """The stage that makes `last` differ between epochs, given that its main chain so far does not."""
    unchecked = [stage for branch in last.inputs if branch is not last.input for stage in branch.walk()]
    for stage in [*unchecked, last]:
        if stage.kind in {"shuffle", "random"} or not all(map(_REPEATABLE.fullmatch, stage.operations)):
            return stage
        hidden = stage.kind == "opaque" or stage.calls_python
        if hidden and _differs_between_runs(stage):
            return stage
    return None


def drawing_stage(pipeline: Stage) -> Stage | None:
    """The first stage that gives other values in each epoch. A shuffle only orders them, and a cache keeps them."""
    ordered = without(pipeline, "shuffle").rewritten(
        lambda stage: source(build(stage.input), "cached") if stage.kind == "cache" and stage.input else stage
    )
    return next(filter(None, map(random_stage, ordered.chain())), None)


def _differs_between_runs(stage: Stage) -> bool:
    """Python can hide randomness, so run it twice; a rare draw still shows in the generators' state."""
    if stage.input:
        stage = stage.after(source(build(stage.input).take(_SAMPLE_ELEMENTS), "sample"))
    dataset = build(stage).take(_SAMPLE_ELEMENTS)
    state, first = _generator_state(), []
    deadline = time.perf_counter() + _SAMPLE_SECONDS
    for element in dataset:
        first.append(_content(element))
        if len(first) >= 4 and time.perf_counter() > deadline:
            break
    return first != [_content(element) for element in dataset.take(len(first))] or state != _generator_state()


def _generator_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _content(element: Any) -> list[bytes]:
    return [tf.io.serialize_tensor(part).numpy() for part in tf.nest.flatten(element, expand_composites=True)]
