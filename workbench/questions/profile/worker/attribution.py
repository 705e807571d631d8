"""Assign the operations of a trace to the user's layers and stages."""

import collections
import re
from typing import Any

from workbench.capture.origins import Origins, layer_location, position
from workbench.capture.stages import Stage
from workbench.compat import keras_private
from workbench.compat.interfaces import LayerLike, ModelLike
from workbench.compat.libraries import is_a
from workbench.questions.profile.calls import ProfileFields
from workbench.questions.profile.record import Lane
from workbench.questions.profile.worker.trace import Event, Operation
from workbench.results.step_times import LayerTime, StageTime
from workbench.worker.scopes import LOSS, OPTIMIZER, Scopes, is_backward

# Each kind of stage's iterator in a trace. Prefetch and parallel stages are left out, as their
# iterators mostly wait.
_ITERATORS = {
    "slices": r"TensorSlice",
    "shuffle": r"Shuffle(AndRepeat)?",
    "batch": r"(Padded)?Batch(V2)?",
    "unbatch": r"Unbatch",
    "cache": r"(Memory|File)Cache(Impl)?",
    "generator": r"Generator",
    "csv": r"CSV",
    "opaque": r"TFRecord|TextLine|FixedLengthRecord",
}
# Operations that only wait for the pipeline, or for operations that are listed by themselves.
_WAITING = re.compile(
    r"Iterator\w*|\w*Dataset\w*|\w*PartitionedCall|(Stateless)?(While|If)|_?Xla(Run|Launch)\w*"
)
_TIMELINE_STEPS = 3


class Attribution:
    def __init__(self, model: ModelLike, origins: Origins) -> None:
        self._model = model
        self._origins = origins
        self._scopes = Scopes().including(model)
        self._stages: list[Stage] = []

    def named(self, pipeline: Stage) -> Stage:
        """Return the pipeline with each function in a scope of its own."""
        self._stages = list(dict.fromkeys(pipeline.walk()))

        def scoped(stage: Stage) -> Stage:
            new = stage.with_inputs(scoped)
            for key in {"map_func", "predicate"} & stage.arguments.keys():
                name = f"stage{self._stages.index(stage)}_{stage.label}"
                scope = re.sub(r"[^A-Za-z0-9_]", "", name)
                new = new.changed(**{key: self._scopes.scoped(stage.function, scope, stage)})
            return new

        return scoped(pipeline)

    def _owner(self, name: str, kind: str) -> Any:
        if kind != "Dataset":
            return self._scopes.owner(name)
        iterator = re.sub(r"\[\d+\]", "", name.rpartition("::")[2])
        # Several stages of one kind cannot be told apart; the first stands for them.
        for stage in self._stages:
            if re.fullmatch(_ITERATORS.get(stage.kind, ""), iterator):
                return stage
        return None

    def times(
        self, operations: list[Operation], steps: int, in_python: dict[Any, float]
    ) -> ProfileFields:
        """Return the seconds for a step of each layer, stage and other part.

        `in_python`, unless it is empty, has those of all but the stages.
        """
        # The seconds of each owner, with a layer's backward pass apart.
        seconds = collections.defaultdict[Any, float](float, in_python)
        backward = collections.defaultdict[Any, float](float)
        on_device = any(operation.on_device for operation in operations)
        for operation in operations:
            owner = self._owner(operation.name, operation.type)
            if not _does_work(owner, operation.type):
                continue
            if isinstance(owner, Stage):
                is_whole = owner.kind == "generator"
                took = operation.total_seconds if is_whole else operation.self_seconds
                seconds[owner] += took / steps
            elif operation.on_device == on_device and not in_python:
                in_backward = is_a(owner, "layers.Layer") and is_backward(operation.name)
                totals = backward if in_backward else seconds
                totals[owner] += operation.self_seconds / steps
        layers = [
            LayerTime(
                name=layer.name,
                type=type(layer).__name__,
                forward=seconds[layer] or None,
                backward=backward[layer] or None,
                **position(layer_location(layer, self._origins)),
            )
            for layer in keras_private.all_layers(self._model)
            if seconds[layer] or backward[layer] or _is_leaf_with_weights(layer)
        ]
        stages = [
            StageTime(
                name=stage.label,
                kind=stage.kind,
                seconds=seconds[stage] or None,
                **position(stage.location),
            )
            for stage in self._stages
            if seconds[stage] or stage.function is not None
        ]
        return ProfileFields(
            layers=layers,
            stages=stages,
            loss=seconds[LOSS] or None,
            optimizer=seconds[OPTIMIZER] or None,
            unassigned=seconds[None] or None,
        )

    def timeline(self, events: list[Event]) -> dict[Lane, list[tuple[float, float]]]:
        """Return the spans of a few steps.

        The first step is skipped, since it includes the profiler's start-up.
        """
        steps = [event for event in events if event.type == "step"][1 : 1 + _TIMELINE_STEPS]
        if not steps:
            return {}
        start = steps[0].start
        length = steps[-1].start + steps[-1].seconds - start
        lanes: dict[Lane, list[tuple[float, float]]] = {
            "step": [(step.start - start, step.seconds) for step in steps]
        }
        for event in events:
            begin = max(0.0, event.start - start)
            end = min(length, event.start + event.seconds - start)
            if event.type == "step" or end <= begin:
                continue
            owner = self._owner(event.name, event.type)
            if _does_work(owner, event.type):
                spans = lanes.setdefault(_lane(owner, event.name), [])
                # Join spans that are too close to be told apart in a picture.
                if spans and begin - sum(spans[-1]) < length / 1000:
                    begin, previous_length = spans.pop()
                    end = max(end, begin + previous_length)
                spans.append((begin, end - begin))
        return lanes


def _does_work(owner: Any, kind: str) -> bool:
    """Return whether an operation's time is its own, and no wait for another that is counted."""
    if kind == "Dataset":
        return owner is not None
    if "PyFunc" in kind and owner is None:  # the generator's iterator already includes this time
        return False
    return not _WAITING.fullmatch(kind)


def _is_leaf_with_weights(layer: LayerLike) -> bool:
    return bool(layer.weights) and len(keras_private.all_layers(layer)) == 1


def _lane(owner: Any, operation: str) -> Lane:
    if isinstance(owner, Stage):
        return "input"
    if owner is None:
        return "other"
    if owner == OPTIMIZER:
        return "optimizer"
    return "backward" if is_backward(operation) else "forward"
