"""The `xla` knob: compile the training step."""

from workbench.compat import tensorflow_private
from workbench.compat.interfaces import ModelLike
from workbench.compat.keras_private import all_layers
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import Arguments, KnobHandler, Values
from workbench.worker.knobs.eager import runs_eagerly
from workbench.worker.restored import Restored


class Xla(KnobHandler):
    names = ("xla",)
    with_fit = True

    def read(self, model: ModelLike, arguments: Arguments) -> Values:
        return {"xla": bool(model.jit_compile)}

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        return xla_obstacle(model)

    def apply(self, target: Restored) -> None:
        """Act also if the knob is not set, since a strategy may rule out the user's own XLA."""
        wanted = target.model.jit_compile if target.config.xla is None else target.config.xla
        obstacle = target.strategy.xla_obstacle or xla_obstacle(target.model)
        if wanted and obstacle:
            target.readback.ignored["xla"] = obstacle
        target.model.jit_compile = bool(wanted and not obstacle)

    def read_back(self, target: Restored) -> Values:
        return self.confirm(target.loop.compiled_by_xla, target)

    def write(self, edits: Edits, target: Restored) -> None:
        edits.set_compile_argument("jit_compile", edits.config.xla)


def xla_obstacle(model: ModelLike) -> str | None:
    blocking = [
        f"`{layer.name}`" for layer in all_layers(model) if not getattr(layer, "supports_jit", True)
    ]
    if len(blocking) == 1:
        return f"XLA cannot compile the layer {blocking[0]}"
    if blocking:
        more = f" and {len(blocking) - 3} more" if len(blocking) > 3 else ""
        return f"XLA cannot compile the layers {', '.join(blocking[:3])}{more}"
    if runs_eagerly(model):
        return "the model runs eagerly"
    if tensorflow_private.ops_are_deterministic():
        return "Keras turns XLA off while operations are deterministic"
    return None
