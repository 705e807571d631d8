"""`Restored`: the user's model and data in a worker. It is what the knobs act on."""

from typing import Any

from workbench.capture.building import then
from workbench.capture.stages import Stage
from workbench.capture.workload import Workload
from workbench.config import Config
from workbench.protocol.messages import Readback
from workbench.worker.devices import Devices
from workbench.worker.feed import first_batches, for_fit
from workbench.worker.loop import Counters, Loop
from workbench.worker.pipeline.samples import without_waits
from workbench.worker.strategies.base import Strategy


class Restored:
    workload: Workload
    config: Config
    readback: Readback
    devices: Devices
    strategy: Strategy
    model: Any
    was_built: bool  # whether the model was built before any knob was applied
    arguments: dict[str, Any]  # of `fit`, with the knobs so far
    own_arguments: dict[str, Any]  # as they were before the knobs
    loop: Loop  # `loop` and `first_step` are set only in time for `read_back`
    first_step: Counters

    @property
    def pipeline(self) -> Stage | None:
        x = self.arguments["x"]
        return x if isinstance(x, Stage) else None

    def quick_pipeline(self, steps: int = -1) -> Stage | None:
        pipeline = self.pipeline and without_waits(self.pipeline)
        return pipeline and (then(pipeline, "take", count=steps) if steps > 0 else pipeline)

    def quick_arguments(self) -> dict[str, Any]:
        """The arguments of `fit`, with data whose first batch comes at once."""
        return for_fit(self.arguments, self.quick_pipeline())

    def quick_batches(self) -> Any:
        return first_batches(self.arguments)
