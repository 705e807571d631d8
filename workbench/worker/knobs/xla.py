"""The `xla` knob: compile the training step."""

from typing import Any

import tensorflow as tf

from workbench.compat import keras_private, tensorflow_private
from workbench.compat.interfaces import ModelLike
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import Arguments, KnobHandler, confirm
from workbench.worker.restored import Restored


class Xla(KnobHandler):
    names, with_fit = ("xla",), True

    def read(self, model: ModelLike, arguments: Arguments) -> dict[str, Any]:
        return {"xla": bool(model.jit_compile)}

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        return xla_obstacle(model)

    def apply(self, target: Restored) -> None:
        wanted = target.model.jit_compile if target.config.xla is None else target.config.xla
        obstacle = target.strategy.xla_obstacle or xla_obstacle(target.model)
        if wanted and obstacle:
            target.readback.ignored["xla"] = obstacle
        target.model.jit_compile = bool(wanted and not obstacle)

    def read_back(self, target: Restored) -> dict[str, Any]:
        return confirm(target, "xla", target.loop.compiled_by_xla)

    def write(self, edits: Edits, target: Restored) -> None:
        edits.set_compile_argument("jit_compile", edits.config.xla)


def xla_obstacle(model: ModelLike) -> str | None:
    blocking = [
        f"`{layer.name}`"
        for layer in keras_private.all_layers(model)
        if not getattr(layer, "supports_jit", True)
    ]
    if blocking:
        more = f" and {len(blocking) - 3} more" if len(blocking) > 3 else ""
        return (
            f"XLA cannot compile the {'layers' if len(blocking) > 1 else 'layer'}"
            f" {', '.join(blocking[:3])}{more}"
        )
    if model.run_eagerly or tf.config.functions_run_eagerly():
        return "the model runs eagerly"
    if tensorflow_private.ops_are_deterministic():
        return "Keras turns XLA off while operations are deterministic"
    return None
