"""The `vectorize` knob: batch first, and map whole batches."""

from workbench.capture.stages import Stage
from workbench.compat.interfaces import ModelLike
from workbench.worker.declined import decline_if
from workbench.worker.editing.pipeline import can_move
from workbench.worker.editing.program import Program
from workbench.worker.knobs.base import Arguments, Phase
from workbench.worker.knobs.rewrite import Rewrite
from workbench.worker.restored import Restored
from workbench.worker.rewrites import batching
from workbench.worker.rewrites.proof import Unproven


class Vectorize(Rewrite[int]):
    """The plan is the number of maps that move. The code follows from the changed pipeline."""

    names = ("vectorize",)
    phase = Phase.ORDER

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        if isinstance(arguments["x"], Stage) and batching.movable_maps(arguments["x"]):
            return None
        return "no map works on single examples just before the batch stage"

    def check(self, target: Restored) -> None:
        # The snapshot's obstacle does not count, since `cache=False` can remove it.
        decline_if(self.obstacle(target.model, target.arguments))

    def depends_on(self, target: Restored) -> object:
        return [(stage.label, stage.site) for stage in batching.movable_maps(target.arguments["x"])]

    def prove(self, target: Restored) -> int:
        pipeline = target.arguments["x"]
        program = Program(target.workload.origins, has_labels=False)
        count = 0
        try:
            for stage in batching.movable_maps(pipeline):
                batching.require_same_on_batches(stage)
                if not can_move(program, stage, batching.batch_stage(pipeline)):
                    raise Unproven(
                        f"other code of yours uses the lines from the {stage.name} to the batch"
                    )
                count += 1
        except Unproven:
            if not count:
                raise
        return count

    def run(self, target: Restored) -> None:
        pipeline = target.arguments["x"]
        nearest = batching.movable_maps(pipeline)[: self.plan]
        target.arguments["x"] = batching.moved_behind_batch(pipeline, nearest, nearest[::-1])
