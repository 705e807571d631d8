"""Assign the operations of a trace to the user's layers and stages."""

import collections
import re
from typing import Any

from workbench.capture.origins import Origins, layer_location, position
from workbench.capture.stages import Stage
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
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
        self._model, self._origins = model, origins
        self._scopes = Scopes(model)
        self._stages: list[Stage] = []

    def named(self, pipeline: Stage) -> Stage:
        """The pipeline with each function in a scope of its own."""
        self._stages = list(dict.fromkeys(pipeline.walk()))

        def scoped(stage: Stage) -> Stage:
            new = stage.with_inputs(scoped)
            for key in {"map_func", "predicate"} & stage.arguments.keys():
                scope = re.sub(
                    r"[^A-Za-z0-9_]", "", f"stage{self._stages.index(stage)}_{stage.label}"
                )
                new = new.changed(**{key: self._scopes.scoped(stage.function, scope, stage)})
            return new

        return scoped(pipeline)

    def _owner(self, name: str, kind: str) -> Any:
        if kind != "Dataset":
            return self._scopes.owner(name)
        last = re.sub(r"\[\d+\]", "", name.rpartition("::")[2])
        # Several stages of one kind cannot be told apart; the first stands for them.
        return next(
            (stage for stage in self._stages if re.fullmatch(_ITERATORS.get(stage.kind, ""), last)),
            None,
        )

    def _counts(self, owner: Any, kind: str) -> bool:
        # The generator's iterator already includes this time.
        from_generator = "PyFunc" in kind and owner is None
        return not (
            from_generator or (_WAITING.fullmatch(kind) and not (kind == "Dataset" and owner))
        )

    def times(
        self, operations: list[Operation], steps: int, in_python: dict[Any, float]
    ) -> ProfileFields:
        """`in_python`, unless it is empty, has the seconds for a step of all but the stages."""
        seconds: dict[tuple[Any, bool], float] = collections.defaultdict(float)
        on_device = any(operation.on_device for operation in operations)
        for operation in operations:
            owner = self._owner(operation.name, operation.type)
            if self._counts(owner, operation.type) and (
                isinstance(owner, Stage) or operation.on_device == on_device
            ):
                whole = isinstance(owner, Stage) and owner.kind == "generator"
                in_backward = is_a(owner, "layers.Layer") and is_backward(operation.name)
                seconds[owner, in_backward] += (
                    operation.total_seconds if whole else operation.self_seconds
                ) / steps
        if in_python:
            seconds = {key: value for key, value in seconds.items() if isinstance(key[0], Stage)}
            seconds |= {(owner, False): value for owner, value in in_python.items()}

        def of(owner: Any, backward: bool = False) -> float | None:
            return seconds.get((owner, backward)) or None

        layers = []
        for layer in keras_private.all_layers(self._model):
            forward, backward = of(layer), of(layer, True)
            if forward or backward or (layer.weights and len(keras_private.all_layers(layer)) == 1):
                kind, where = type(layer).__name__, position(layer_location(layer, self._origins))
                layers.append(
                    LayerTime(
                        name=layer.name, type=kind, forward=forward, backward=backward, **where
                    )
                )
        shown = [stage for stage in self._stages if of(stage) or stage.function is not None]
        stages = [
            StageTime(name=s.label, kind=s.kind, seconds=of(s), **position(s.location))
            for s in shown
        ]
        return ProfileFields(
            layers=layers,
            stages=stages,
            loss=of(LOSS),
            optimizer=of(OPTIMIZER),
            unassigned=of(None),
        )

    def timeline(self, events: list[Event]) -> dict[Lane, list[tuple[float, float]]]:
        """The spans of a few steps.

        The first step is skipped, since it includes the profiler's start-up.
        """
        steps = [event for event in events if event.type == "step"][1 : 1 + _TIMELINE_STEPS]
        if not steps:
            return {}
        start, length = steps[0].start, steps[-1].start + steps[-1].seconds - steps[0].start
        lanes: dict[Lane, list[tuple[float, float]]] = {
            "step": [(step.start - start, step.seconds) for step in steps]
        }
        for event in events:
            begin, end = (
                max(0.0, event.start - start),
                min(length, event.start + event.seconds - start),
            )
            if event.type == "step" or end <= begin:
                continue
            if self._counts(owner := self._owner(event.name, event.type), event.type):
                spans = lanes.setdefault(_lane(owner, event.name), [])
                # Too close to be told apart in a picture.
                if spans and begin - sum(spans[-1]) < length / 1000:
                    begin, end = spans[-1][0], max(end, sum(spans.pop()))
                spans.append((begin, end - begin))
        return lanes


def _lane(owner: Any, operation: str) -> Lane:
    if isinstance(owner, Stage):
        return "input"
    if owner is None:
        return "other"
    return (
        "optimizer" if owner == OPTIMIZER else "backward" if is_backward(operation) else "forward"
    )
