"""The `steps_per_execution` knob: several steps in one call from Python."""

from typing import Any

from workbench.compat.libraries import is_keras_2
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import Arguments, KnobHandler
from workbench.worker.restored import Restored


class StepsPerExecution(KnobHandler):
    names, with_fit = ("steps_per_execution",), True

    def read(self, model: Any, arguments: Arguments) -> dict[str, Any]:
        steps = model.steps_per_execution  # a variable, in Keras 2
        return {"steps_per_execution": int(steps.numpy()) if hasattr(steps, "numpy") else steps}

    def obstacle(self, model: Any, arguments: Arguments) -> str | None:
        is_stuck = is_keras_2(model) and arguments.get("is_unsized")
        return "Keras 2 fuses steps only on data whose length it knows" if is_stuck else None

    def apply(self, target: Restored) -> None:
        if not (wanted := target.config.steps_per_execution):
            return
        if wanted > 1 and (reason := target.workload.description.unavailable.get("steps_per_execution")):
            target.readback.ignored["steps_per_execution"] = reason
        else:
            target.model.steps_per_execution = wanted

    def write(self, edits: Edits, target: Restored) -> None:
        edits.set_compile_argument("steps_per_execution", edits.config.steps_per_execution)
