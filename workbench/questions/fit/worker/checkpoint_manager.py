"""When a checkpoint is written, what goes into it, and whether one belongs to this training."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from workbench.capture.live import has_state
from workbench.capture.state import State, variables_of
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.errors import WorkloadError
from workbench.questions.fit.calls import FitPlan
from workbench.questions.fit.record import CheckpointCost
from workbench.questions.fit.worker.checkpoints import Checkpoints
from workbench.questions.fit.worker.lineage import Lineage, Weights, digest_of
from workbench.questions.fit.worker.setup import FitSetup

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
    # The callbacks' attributes, in checkpoints that have no `shared`.
    callbacks: list[dict[str, Any]] | None = None
    shared: list[list[Any]] = field(default_factory=list)  # as `SharedState` gives it


def _outline(model: ModelLike) -> dict[str, Any]:
    """Return the classes and shapes that identify a model, its optimizers and its metrics.

    Names are left out, since Keras renumbers them on each run.
    """
    objects = {
        "model": keras_private.all_layers(model),
        "optimizer": keras_private.all_optimizers(model),
    }
    outline = {}
    for part, variables in variables_of(model).items():
        classes = [type(each).__name__ for each in objects.get(part, [])]
        outline[part] = [classes, [list(variable.shape) for variable in variables]]
    return outline


class CheckpointManager:
    def __init__(self, plan: FitPlan, setup: FitSetup, warn: Callable[[str], None]) -> None:
        assert plan.checkpoint
        workload = setup.workload
        self._plan = plan
        self._model = setup.model
        self._warn = warn
        self._given = setup.given_weights
        self._model_id = workload.model_id
        self._data_digest = workload.data_digest()
        # Each worker draws weights of its own for a model that it builds.
        is_built_by_function = workload.from_functions and not has_state(workload.folder)
        self._is_drawn_anew = is_built_by_function or not setup.was_built
        self._keeps_data = not workload.from_functions  # from one fit to the next
        self._files = Checkpoints(plan.checkpoint)
        self._content = self._files.latest(warn)
        self._save_seconds: list[float] = []
        self._last_save = time.monotonic()

    def saved_state(self, batch_size: int | None) -> TrainingState | None:
        if self._content is None:
            return None
        fields = self._content["saved"]
        saved = TrainingState(**fields, shared=self._content.get("shared", []))
        saved.position = Position(**fields["position"])
        if saved.position.batch and saved.batch_size != batch_size:
            raise self._refusal(
                f"stands within an epoch of batches of {saved.batch_size}", "that batch_size"
            )
        return saved

    def begin(self, saved: TrainingState) -> int:
        """Assign the checkpoint's values, if there is one, to the model, which must then be built.

        Return how many of its epochs the user's objects have been through already.
        """
        content = self._content or {}
        self._content = None  # its arrays are as large as the model
        if "lineage" in content:
            self._lineage = Lineage(**content["lineage"])
        else:
            self._lineage = Lineage(self._given.updates, self._given.zeros, self._data_digest)
        if content:
            self._restore(content)
            self._protect_given_weights(saved, has_lineage="lineage" in content)
        epochs = self._lineage.weights.setdefault(self._given.digest, 0)
        if self._model_id not in self._lineage.models:
            self._lineage.models.append(self._model_id)
            return 0
        return epochs if self._keeps_data else 0

    def _protect_given_weights(self, saved: TrainingState, has_lineage: bool) -> None:
        """Refuse to resume if that would discard what the user's model has learnt."""
        given = self._given
        restored = Weights.of(self._model)
        if given.digest == restored.digest or given.digest in self._lineage.weights:
            return
        if has_lineage:
            model_id = None if self._is_drawn_anew else self._model_id
            would_lose = self._lineage.has_learnt_elsewhere(given, model_id)
        else:
            would_lose = given.updates >= restored.updates
        if would_lose and not self._is_from_damaged_checkpoint(saved, restored):
            epoch = saved.position.epoch + bool(saved.position.step)
            raise WorkloadError(
                f"Your model's weights are not from the training in {self._plan.checkpoint}, or"
                " have changed since. Resuming would replace them with those of its checkpoint"
                f" from epoch {epoch}. To go on from your weights, name another folder. To go back"
                " to the checkpoint, build the model anew."
            )
        if self._lineage.data != self._data_digest:
            self._warn(
                f"It resumed from the checkpoint in {self._plan.checkpoint}, which was trained on"
                " other data, or on another split of it. If that is another training, build the"
                " model anew and name another folder."
            )
        elif given.updates and not would_lose:
            self._warn(
                f"The checkpoint in {self._plan.checkpoint} has replaced your model's less trained"
                " weights."
            )

    def _is_from_damaged_checkpoint(self, saved: TrainingState, restored: Weights) -> bool:
        """Return whether the model is ahead only by damaged checkpoints, whose steps are redone."""
        is_same_model = self._model_id in self._lineage.models
        if not (is_same_model and saved.epochs and saved.position.epoch < self._plan.epochs):
            return False
        per_epoch = math.ceil((restored.updates - self._lineage.updates) / len(saved.epochs))
        return 0 < self._given.updates - restored.updates <= per_epoch * len(self._files.damaged)

    def _restore(self, content: Any) -> None:
        outline = _outline(self._model)
        if content["outline"]["model"] != outline["model"]:
            raise self._refusal("is from another model", "that model")
        if content["outline"]["optimizer"] != outline["optimizer"]:
            raise self._refusal(
                "was trained with another optimizer, precision or accumulate", "the same Config"
            )
        for part, variables in variables_of(self._model).items():
            if content["outline"][part] == outline[part]:
                for variable, value in zip(variables, content["variables"][part], strict=True):
                    variable.assign(value)

    def _refusal(self, problem: str, remedy: str) -> WorkloadError:
        return WorkloadError(
            f"The checkpoint in {self._plan.checkpoint} {problem}. Resume with {remedy}, or name"
            " another folder."
        )

    def is_due(self, steps_since: int) -> bool:
        if self._plan.checkpoint_every:
            return steps_since >= self._plan.checkpoint_every
        interval = max(_LEAST_INTERVAL, max(self._save_seconds, default=0) / _MOST_SHARE)
        return steps_since > 0 and time.monotonic() - self._last_save > interval

    def save(self, saved: TrainingState) -> bool:
        """Return whether it was written. A full disk only warns, and does not end the training."""
        started = time.monotonic()
        values = {
            part: [variable.numpy() for variable in variables]
            for part, variables in variables_of(self._model).items()
        }
        if not saved.position.step:  # the user may load these weights from a ModelCheckpoint
            self._lineage.weights[digest_of(self._model, values["model"])] = len(saved.epochs)
        state = dataclasses.asdict(saved)
        content = {
            "saved": state,
            # It stands apart, since earlier releases take no further key in "saved".
            "shared": state.pop("shared"),
            "outline": _outline(self._model),
            "variables": values,
        }
        if not self._write(content):
            return False
        self._save_seconds.append(time.monotonic() - started)
        return True

    def note_result(self, state: State, epochs: int) -> None:
        """Record the weights that the user gets.

        They are not the last checkpoint's if a callback restored others.
        """
        digest = digest_of(self._model, state.variables)
        if digest not in self._lineage.weights:
            self._lineage.weights[digest] = epochs
            if content := self._files.latest(lambda _: None):
                self._write(content)

    def _write(self, content: dict[str, Any]) -> bool:
        try:
            self._size = self._files.save(content | {"lineage": dataclasses.asdict(self._lineage)})
        except OSError as error:
            self._warn(
                f"A checkpoint could not be written ({error.strerror}). The earlier ones stand;"
                " free some space."
            )
            return False
        finally:
            self._last_save = time.monotonic()
        return True

    def cost(self) -> CheckpointCost | None:
        seconds = self._save_seconds
        if not seconds:
            return None
        return CheckpointCost(
            count=len(seconds), seconds=statistics.fmean(seconds), size=self._size
        )
