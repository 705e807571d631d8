"""`Training`: what a call of `fit` did, kept for the panel and the report."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.results.answer import Answer
from workbench.results.base import UNSAVED


@dataclass(frozen=True, kw_only=True)
class CheckpointCost:
    count: int
    seconds: float  # the mean for one checkpoint
    size: int


@dataclass(frozen=True, kw_only=True)
class Training(Answer):
    """What one call of `Workbench.fit` did.

    `fit` returns a Keras History, and adds this record to `bench.results`.

    Attributes:
        kind: Always `"training"`.
        epochs: The numbers of the finished epochs, from 0, including those before a resumed
            checkpoint.
        history: The values of the loss and of each metric over the epochs. A value that was not
            finite is None.
        epoch_seconds: Seconds of each epoch since the last start or restart, without validation.
        steps_per_epoch: Steps in one epoch, or None if that is not known.
        ignored: The knobs that had no effect, each with the reason.
        emulated: Whether the replicas shared one machine's cores.
        resumed_at: The epoch and the step, both from 0, at which it resumed from a checkpoint, or
            None.
        restarts: How often it restarted from a checkpoint after a process was lost.
        stopped_early: Whether a callback stopped it.
        diverged: Whether it ended because the weights were no longer finite. The model then has the
            last finite ones.
        checkpoints: The `count` of checkpoints written, the mean `seconds` of one, and the last
            one's `size` in bytes. None if it wrote none.
        staleness: Under `"parameter_server"`, the mean number of updates by other workers within a
            step.
        bytes_per_step: Bytes that all workers together sent in one step, or None if they were not
            counted.
        trained_weights: A digest of the weights that it left in the model. Empty in files before
            version 3.
        worked_for_chief: Whether this process was a task of a real cluster other than the chief.
            Not saved.
        status, message: `"ok"`, or else how it ended, with the cause and the remedy.
        notes, warnings: Sentences to read before trusting the result.
        details: The worker's traceback and log after a failure. Not saved.

    Example:
        ```python
        bench.fit(epochs=1)
        training = bench.results[-1]
        print(training.history["loss"], training.epoch_seconds)
        ```
    """

    kind: Literal["training"] = field(default="training", repr=False)
    epochs: list[int] = field(default_factory=list)
    history: dict[str, list[float | None]] = field(default_factory=dict)
    epoch_seconds: list[float] = field(default_factory=list)
    steps_per_epoch: int | None = None
    ignored: dict[str, str] = field(default_factory=dict)
    emulated: bool = False
    resumed_at: tuple[int, int] | None = None
    restarts: int = 0
    stopped_early: bool = False
    diverged: bool = False
    checkpoints: CheckpointCost | None = None
    staleness: float | None = None
    bytes_per_step: float | None = None
    trained_weights: str = field(default="", repr=False)
    worked_for_chief: bool = field(default=False, repr=False, compare=False, metadata=UNSAVED)

    @property
    def _depends_on_weights(self) -> bool:
        return bool(self.epochs) or self._has_trained

    @property
    def _has_trained(self) -> bool:
        if self.trained_weights:
            return self.trained_weights != self.snapshot.weights
        return bool(self.epochs) or self.status == "cancelled"  # a stop keeps what was learnt
