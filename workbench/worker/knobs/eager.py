"""The `eager` knob: run the step op by op, or as a graph."""

import inspect
from collections.abc import Mapping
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
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase
from workbench.worker.pipeline import behaviour
from workbench.worker.restored import Restored
from workbench.worker.rewrites import proof


class Eager(KnobHandler):
    names, phase = ("eager",), Phase.EXECUTION
    with_fit = True

    def read(self, model: ModelLike, arguments: Arguments) -> dict[str, Any]:
        return {"eager": bool(model.run_eagerly or tf.config.functions_run_eagerly())}

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        if not self.read(model, arguments)["eager"]:
            return None
        for callback, name, value in callbacks.changes_in_layers(
            arguments.get("callbacks", []), all_layers(model)
        ):
            if not holds_variables(value):
                return (
                    f"{callbacks.name_of(callback)} changes `{name}`, and a graph would keep its"
                    " first value"
                )
        return None

    def apply(self, target: Restored) -> None:
        model, wanted = target.model, target.config.eager
        if wanted is None or wanted == self.read(model, {})["eager"]:
            return
        self._was_compiled_so = bool(model.run_eagerly)
        if wanted:
            model.run_eagerly, model.jit_compile = True, False
        elif reason := self.reason_against(target, {}):
            target.readback.ignored["eager"] = reason
        elif proof.proven(target, "eager", lambda: _same_as_a_graph(target)):
            model.run_eagerly = False
            tf.config.run_functions_eagerly(False)

    def write(self, edits: Edits, target: Restored) -> None:
        wanted = edits.config.eager
        if wanted or self._was_compiled_so:
            edits.set_compile_argument("run_eagerly", wanted)
        is_automatic = edits.compile and argument(edits.compile[1], "jit_compile", None) is None
        had_xla = target.workload.description.written.xla
        # On a GPU, Keras turns XLA on by itself once the step is a graph.
        if edits.config.xla is None and (
            had_xla if wanted else is_automatic and target.workload.description.gpus
        ):
            edits.set_compile_argument("jit_compile", False)
        if not wanted and target.workload.description.settings.eager:
            edits.run_functions_eagerly(False)


def _same_as_a_graph(target: Restored) -> bool:
    """A graph runs the step's Python once, so what that draws or counts would stand still."""
    first, *later = map(proof.few_rows, target.spread_batches().repeat().take(3))
    model = proof.moved_copy(target.workload, first)
    op_by_op = proof.outcomes(model, [first])
    _require_constant_inputs(_reach_of_step(model), target.script.changing)
    before = _python_state(model)
    with behaviour.moved_generators() as generators:
        op_by_op += proof.outcomes(model, later)
    if generators or behaviour.named_generators(_reach_of_step(model)):
        raise proof.Unproven(
            "a graph runs the step's Python only once, and so would keep one draw of its numbers"
        )
    if changed := side_effects.changes(before, _python_state(model), private_too=True):
        raise proof.Unproven(
            f"each step changes `{changed[0]}` in Python, which a graph would do only once"
        )

    model, was_eager = proof.moved_copy(target.workload, first), tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(False)
    try:
        with proof.failing_as("the step cannot run as a graph"):
            as_graph = [
                *proof.outcomes(model, [first], as_graph=True),
                *proof.outcomes(model, later, as_graph=True),
            ]
    finally:
        tf.config.run_functions_eagerly(was_eager)
    proof.require_same(
        op_by_op, as_graph, model, "a graph runs the step's Python only once, and then"
    )
    return True


def _require_constant_inputs(reach: Reach, changing: Mapping[str, str]) -> None:
    needed = effects.consulted(reach) & changing.keys()
    for label, value in reach.values.items():
        name = effects.last_name(label)
        if name in needed and not holds_variables(value):
            raise proof.Unproven(
                f"{changing[name]} changes `{name}`, and a graph would keep its first value"
            )


def _reach_of_step(model: ModelLike) -> Reach:
    layers = {layer.name: layer for layer in all_layers(model)}
    held = {
        f"{name}.{key}": value
        for name, layer in layers.items()
        for key, value in vars(layer).items()
    }
    # As in a Lambda.
    functions = {label: value for label, value in held.items() if inspect.isfunction(value)}
    metrics = compile_arguments(model) if capabilities_of(model).shows_compile_arguments else {}
    return Reach(layers | functions | metrics, (*callbacks.STEP_METHODS, "fn"))


def _python_state(model: ModelLike) -> side_effects.State:
    """Return a summary of the plain values that the step's code reaches."""
    values = _reach_of_step(model).values.items()
    return {
        label: side_effects.summary(value)
        for label, value in values
        if not isinstance(value, tf.Tensor)
    }
