"""When a training writes a checkpoint, what goes into it, and whether one belongs to this training."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from workbench.capture.state import variables_of
from workbench.compat import keras_private
from workbench.errors import WorkloadError
from workbench.questions.fit.calls import FitPlan
from workbench.questions.fit.record import CheckpointCost
from workbench.questions.fit.worker.checkpoints import Checkpoints

_LEAST_INTERVAL = 10.0  # seconds
_MOST_SHARE = 0.02  # of the training time, that checkpoints within epochs may take


@dataclass
class Position:
    seed: int
    epoch: int
    step: int = 0  # within the epoch
    passes: int = 0  # over the data; with steps_per_epoch, a pass is not an epoch
    batch: int = 0  # within the pass
    stopped: bool = False  # by a callback


@dataclass
class TrainingState:
    position: Position
    batch_size: int | None
    history: dict[str, list[Any]] = field(default_factory=dict)
    epochs: list[int] = field(default_factory=list)
    callbacks: list[dict[str, Any]] | None = None


def _outline(model: Any) -> dict[str, Any]:
    """The classes and shapes that identify a model. Names are left out, since Keras renumbers them on each run."""
    variables = variables_of(model)
    kinds = {
        "model": [type(layer).__name__ for layer in keras_private.all_layers(model)],
        "optimizer": [type(optimizer).__name__ for optimizer in keras_private.all_optimizers(model)],
        "metrics": [],
    }
    return {part: [kinds[part], [list(variable.shape) for variable in variables[part]]] for part in kinds}


class CheckpointManager:
    def __init__(self, plan: FitPlan, model: Any, warn: Callable[[str], None]) -> None:
        assert plan.checkpoint
        self._plan, self._model, self._warn = plan, model, warn
        self._files = Checkpoints(plan.checkpoint)
        self._content = self._files.latest(warn)
        self._seconds: list[float] = []
        self._size = 0
        self._last = time.monotonic()

    def saved_state(self, batch_size: int | None) -> TrainingState | None:
        if self._content is None:
            return None
        saved = TrainingState(**self._content["saved"] | {"position": Position(**self._content["saved"]["position"])})
        if saved.position.batch and saved.batch_size != batch_size:
            raise self._refusal(f"stands within an epoch of batches of {saved.batch_size}", "that batch_size")
        return saved

    def restore(self) -> None:
        """Assign the checkpoint's values to the model, which must be built."""
        content, self._content, outline = self._content, None, _outline(self._model)
        if content["outline"]["model"] != outline["model"]:
            raise self._refusal("is from another model", "that model")
        if content["outline"]["optimizer"] != outline["optimizer"]:
            raise self._refusal("was trained with another optimizer, precision or accumulate", "the same Config")
        for part, variables in variables_of(self._model).items():
            if content["outline"][part] == outline[part]:
                for variable, value in zip(variables, content["variables"][part], strict=True):
                    variable.assign(value)

    def _refusal(self, problem: str, remedy: str) -> WorkloadError:
        return WorkloadError(
            f"The checkpoint in {self._plan.checkpoint} {problem}. Resume with {remedy}, or name another folder."
        )

    def is_due(self, steps_since: int) -> bool:
        if self._plan.checkpoint_every:
            return steps_since >= self._plan.checkpoint_every
        interval = max(_LEAST_INTERVAL, max(self._seconds, default=0) / _MOST_SHARE)
        return steps_since > 0 and time.monotonic() - self._last > interval

    def save(self, saved: TrainingState) -> bool:
        """Return whether it was written. A full disk only warns, and does not end the training."""
        started = time.monotonic()
        values = {part: [v.numpy() for v in variables] for part, variables in variables_of(self._model).items()}
        try:
            content = {"saved": dataclasses.asdict(saved), "outline": _outline(self._model), "variables": values}
            self._size = self._files.save(content)
            self._seconds.append(time.monotonic() - started)
        except OSError as error:
            self._warn(
                f"A checkpoint could not be written ({error.strerror}). The earlier ones stand; free some space."
            )
            return False
        finally:
            self._last = time.monotonic()
        return True

    def cost(self) -> CheckpointCost | None:
        if not self._seconds:
            return None
        return CheckpointCost(count=len(self._seconds), seconds=statistics.fmean(self._seconds), size=self._size)
