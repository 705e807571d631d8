"""The `steps_per_execution` knob: several steps in one call from Python."""

from typing import Any

from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import Arguments, KnobHandler
from workbench.worker.restored import Restored


class StepsPerExecution(KnobHandler):
    names = ("steps_per_execution",)

    def read(self, model: Any, arguments: Arguments) -> dict[str, Any]:
        return {"steps_per_execution": model.steps_per_execution}

    def apply(self, target: Restored) -> None:
        target.model.steps_per_execution = target.config.steps_per_execution or target.model.steps_per_execution

    def write(self, edits: Edits, target: Restored) -> None:
        edits.set_compile_argument("steps_per_execution", edits.config.steps_per_execution)
