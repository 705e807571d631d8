"""The validation at an epoch's end."""

from typing import Any

from workbench.capture.generators import GeneratorCall
from workbench.capture.stages import Stage
from workbench.worker.feed import for_fit
from workbench.worker.knobs.xla import plain_steps
from workbench.worker.pipeline.seeding import seeded


class Validation:
    def __init__(self, arguments: dict[str, Any], schedule: dict[str, Any], seed: int) -> None:
        x = arguments["x"]
        self._generator = x if isinstance(x, GeneratorCall) else None
        made = for_fit(arguments, seeded(x, seed) if isinstance(x, Stage) else None)
        self._arguments: dict[str, Any] = {
            name: made[name] for name in ("x", "y", "sample_weight", "batch_size") if name in made
        }
        self._steps, self._frequency = schedule.get("validation_steps"), schedule.get("validation_freq", 1)

    def logs(self, model: Any, epoch: int, callbacks: Any) -> dict[str, Any]:
        often = self._frequency
        if (epoch + 1) % often if isinstance(often, int) else epoch + 1 not in often:
            return {}
        arguments: dict[str, Any] = {"x": self._generator.start()} if self._generator else self._arguments
        with plain_steps(model):
            logs = model.evaluate(**arguments, steps=self._steps, callbacks=callbacks, verbose=0, return_dict=True)
        return {f"val_{name}": value for name, value in logs.items()}
