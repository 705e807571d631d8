"""The `eager` knob: run the step op by op, or as a graph."""

from typing import Any

import tensorflow as tf

from workbench.capture.reading import argument
from workbench.compat.keras_private import all_layers
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase
from workbench.worker.restored import Restored
from workbench.worker.rewrites import proof


class Eager(KnobHandler):
    names, phase = ("eager",), Phase.EXECUTION
    with_fit = True

    def read(self, model: Any, arguments: Arguments) -> dict[str, Any]:
        return {"eager": bool(model.run_eagerly or tf.config.functions_run_eagerly())}

    def apply(self, target: Restored) -> None:
        model, wanted = target.model, target.config.eager
        if wanted is None or wanted == self.read(model, {})["eager"]:
            return
        self._was_compiled_so = bool(model.run_eagerly)
        if wanted:
            model.run_eagerly, model.jit_compile = True, False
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
        if edits.config.xla is None and (had_xla if wanted else is_automatic and target.workload.description.gpus):
            edits.set_compile_argument("jit_compile", False)
        if not wanted and target.workload.description.settings.eager:
            edits.run_functions_eagerly(False)


def _same_as_a_graph(target: Restored) -> bool:
    """A graph runs the step's Python once, so what that draws or counts would stand still."""
    first, *later = map(proof.few_rows, target.quick_batches().repeat().take(3))
    model = proof.plain_copy(target.workload)
    op_by_op = proof.outcomes(model, [first])
    before = _python_state(model)
    op_by_op += proof.outcomes(model, later)
    if changed := [name for name, value in _python_state(model).items() if value != before.get(name)]:
        raise proof.Unproven(f"each step changes `{changed[0]}` in Python, which a graph would do only once")

    model, was_eager = proof.plain_copy(target.workload), tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(False)
    try:
        with proof.failing_as("the step cannot run as a graph"):
            as_graph = [*proof.outcomes(model, [first], as_graph=True), *proof.outcomes(model, later, as_graph=True)]
    finally:
        tf.config.run_functions_eagerly(was_eager)
    proof.require_same(op_by_op, as_graph, model, "a graph runs the step's Python only once, and then")
    return True


def _python_state(model: Any) -> dict[str, object]:
    return {
        f"{layer.name}.{name}": len(value) if isinstance(value, list | dict) else value
        for layer in all_layers(model)
        for name, value in vars(layer).items()
        if isinstance(value, int | float | list | dict) and not name.startswith("_")
    }
