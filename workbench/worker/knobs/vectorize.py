"""The `vectorize` knob: batch first, and map whole batches."""

from typing import Any

from workbench.capture.stages import Stage
from workbench.compat.interfaces import ModelLike
from workbench.worker.editing.pipeline import can_move
from workbench.worker.editing.program import Program
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase
from workbench.worker.restored import Restored
from workbench.worker.rewrites import batching, proof

_NAME = "vectorize"


class Vectorize(KnobHandler):
    names, phase = (_NAME,), Phase.ORDER

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        has_maps = isinstance(x := arguments["x"], Stage) and batching.maps_before_batch(x)[0]
        return None if has_maps else "no map works on single examples just before the batch stage"

    def apply(self, target: Restored) -> None:
        self._moved: int | None = None
        if not target.config.vectorize:
            return
        if (reason := self.obstacle(target.model, target.arguments)) or not target.pipeline:
            target.readback.ignored[_NAME] = str(reason)
            return
        maps, batch = batching.maps_before_batch(target.pipeline)
        assert batch
        names = [(stage.label, stage.site) for stage in maps]
        self._moved = proof.proven(target, _NAME, lambda: _movable(maps, batch, target), names)
        if self._moved:
            moved = maps[: self._moved][::-1]
            target.arguments["x"] = batching.moved_behind(target.pipeline, batch, moved, moved)

    def read_back(self, target: Restored) -> dict[str, Any]:
        return {_NAME: bool(self._moved)}


def _movable(maps: list[Stage], batch: Stage, target: Restored) -> int:
    """How many of the maps can move, from the nearest on."""
    program = Program(target.workload.origins, has_labels=False)
    for count, stage in enumerate(maps):
        try:
            batching.require_same_on_batches(stage)
            if not can_move(program, stage, batch):
                raise proof.Unproven(
                    f"other code of yours uses the lines from the {stage.name} to the batch"
                )
        except proof.Unproven:
            if count:
                return count
            raise
    return len(maps)
