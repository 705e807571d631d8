"""The `eager` knob: run the step op by op, or as a graph."""

import inspect
from typing import Any

import tensorflow as tf

from workbench.capture import callbacks, effects
from workbench.capture.describe import capabilities_of
from workbench.capture.loops.reach import Reach, holds_variables
from workbench.capture.reading import argument
from workbench.compat.interfaces import ModelLike
from workbench.compat.keras_private import all_layers, compile_arguments
from workbench.worker import side_effects
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import Arguments, Phase, Values
from workbench.worker.knobs.rewrite import Rewrite
from workbench.worker.pipeline import behaviour
from workbench.worker.restored import Restored
from workbench.worker.rewrites import proof
from workbench.worker.rewrites.graph_proof import RUNS_ONCE, GraphProof


def runs_eagerly(model: ModelLike) -> bool:
    return bool(model.run_eagerly or tf.config.functions_run_eagerly())


class Eager(Rewrite[None]):
    """Only `eager=False` is a rewrite. The other way needs no proof."""

    names = ("eager",)
    phase = Phase.EXECUTION
    with_fit = True

    def read(self, model: ModelLike, arguments: Arguments) -> Values:
        return {"eager": runs_eagerly(model)}

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        if not runs_eagerly(model):
            return None
        given = arguments.get("callbacks", [])
        for callback, name, value in callbacks.changes_in_layers(given, all_layers(model)):
            if not holds_variables(value):
                return _kept_by_a_graph(callbacks.name_of(callback), name)
        return None

    def change(self, value: bool, target: Restored) -> None:
        model = target.model
        self._was_compiled_eager = model.run_eagerly
        if value == runs_eagerly(model):
            return
        if value:
            model.run_eagerly = True
            model.jit_compile = False
        else:
            self.rewrite(target)

    def prove(self, target: Restored) -> None:
        _TrainStepProof(target).prove()

    def run(self, target: Restored) -> None:
        target.model.run_eagerly = False
        tf.config.run_functions_eagerly(False)

    def read_back(self, target: Restored) -> Values:
        return self.read(target.model, {})

    def write(self, edits: Edits, target: Restored) -> None:
        eager = edits.config.eager
        description = target.workload.description
        if eager or self._was_compiled_eager:
            edits.set_compile_argument("run_eagerly", eager)
        # On a GPU, Keras turns XLA on by itself once the step is a graph.
        is_automatic = edits.compile and argument(edits.compile[1], "jit_compile", None) is None
        xla_would_be_on = description.written.xla if eager else is_automatic and description.gpus
        if xla_would_be_on and edits.config.xla is None:
            edits.set_compile_argument("jit_compile", False)
        if not eager and description.settings.eager:
            edits.run_functions_eagerly(False)


class _TrainStepProof(GraphProof):
    """Compares the logs and the gradients of the model's `train_step`."""

    failure = "the step cannot run as a graph"
    sees_private = True

    def __init__(self, target: Restored) -> None:
        self._target = target
        self._batches = list(map(proof.few_rows, target.spread_batches().repeat().take(3)))

    def train(self) -> Any:
        first, *later = self._batches
        self._model = proof.moved_copy(self._target.workload, first)
        with self.watching(self._python_state):
            results = proof.outcomes(self._model, [first], as_graph=self.as_graph)
        with self.watching(self._python_state):
            with behaviour.moved_generators() as drawn_from:
                results += proof.outcomes(self._model, later, as_graph=self.as_graph)
            if not self.as_graph:
                self._require_constant_inputs(drawn_from)
        return results

    def require_same(self, op_by_op: Any, as_graph: Any) -> None:
        proof.require_same(op_by_op, as_graph, self._model, f"{RUNS_ONCE}, and then")

    def _require_constant_inputs(self, drawn_from: list[Any]) -> None:
        reach = self._reach()
        changing = self._target.script.changing
        read = effects.consulted(reach)
        for label, value in reach.values.items():
            name = effects.last_name(label)
            if name in read and name in changing and not holds_variables(value):
                self.refuse(_kept_by_a_graph(changing[name], name))
        if drawn_from or behaviour.named_generators(reach):
            self.refuse(f"{RUNS_ONCE}, and so would keep one draw of its numbers")

    def _reach(self) -> Reach:
        roots = {layer.name: layer for layer in all_layers(self._model)}
        roots |= {
            f"{name}.{attribute}": value
            for name, layer in roots.items()
            for attribute, value in vars(layer).items()
            if inspect.isfunction(value)  # as in a Lambda
        }
        if capabilities_of(self._model).shows_compile_arguments:
            roots |= compile_arguments(self._model)
        return Reach(roots, (*callbacks.STEP_METHODS, "fn"))

    def _python_state(self) -> side_effects.State:
        return {
            label: side_effects.summary(value)
            for label, value in self._reach().values.items()
            if not isinstance(value, tf.Tensor)
        }


def _kept_by_a_graph(changer: str, name: str) -> str:
    return f"{changer} changes `{name}`, and a graph would keep its first value"
