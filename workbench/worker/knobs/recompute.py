"""The `recompute` knob: redo activations in the backward pass instead of keeping them."""

from workbench.worker import recomputing
from workbench.worker.editing.expressions import path_to
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import KnobHandler, Phase, Values
from workbench.worker.recompute_choice import Blocks, apply_recompute
from workbench.worker.restored import Restored


class Recompute(KnobHandler):
    names = ("recompute",)
    phase = Phase.LAYERS
    _blocks = Blocks()

    def change(self, value: bool, target: Restored) -> None:
        if value:
            self._blocks = apply_recompute(target.model, target.quick_batches(), target.readback)

    def read_back(self, target: Restored) -> Values:
        return {"recompute": bool(self._blocks)}

    def write(self, edits: Edits, target: Restored) -> None:
        program = edits.program
        recompute = edits.define(recomputing.recompute)
        between = edits.define(recomputing.recompute_between) if self._blocks.chains else ""
        if not target.was_built:
            program.remarks.append(
                "The model must be built before these lines: call it once on a batch."
            )
        for layer in self._blocks.layers:
            program.before_fit(f"{recompute}({program.model}{path_to(target.model, layer)})")
        for part, cuts, again in self._blocks.chains:
            program.before_fit(
                f"{between}({program.model}{path_to(target.model, part)}, {cuts}, {again})"
            )
        edits.step_is_stale = True
