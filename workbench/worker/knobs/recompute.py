"""The `recompute` knob: redo activations in the backward pass instead of keeping them."""

from typing import Any

from workbench.worker import recomputing
from workbench.worker.editing.expressions import path_to
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import KnobHandler, Phase
from workbench.worker.recompute_choice import Blocks, apply_recompute
from workbench.worker.restored import Restored


class Recompute(KnobHandler):
    names, phase = ("recompute",), Phase.LAYERS

    def apply(self, target: Restored) -> None:
        self._blocks = Blocks()
        if target.config.recompute:
            self._blocks = apply_recompute(target.model, target.quick_batches(), target.readback)

    def read_back(self, target: Restored) -> dict[str, Any]:
        return {"recompute": bool(self._blocks)}

    def write(self, edits: Edits, target: Restored) -> None:
        program, blocks = edits.program, self._blocks
        recompute = edits.define(recomputing.recompute)
        between = edits.define(recomputing.recompute_between) if blocks.chains else ""
        if not target.was_built:
            program.remarks.append(
                "The model must be built before these lines: call it once on a batch."
            )
        for layer in blocks.layers:
            program.before_fit(f"{recompute}({program.model}{path_to(target.model, layer)})")
        for part, cuts, again in blocks.chains:
            program.before_fit(
                f"{between}({program.model}{path_to(target.model, part)}, {cuts}, {again})"
            )
        edits.step_is_stale = True
