"""A call of `fit`, `evaluate` or `predict` in a timed run.

Its events come from hooks on Keras's `CallbackList`. A callback of ours would change the speed,
since Keras then stops running the others beside the steps.
"""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.capture.arguments import flat_callbacks
from workbench.capture.origins import place
from workbench.compat.interfaces import ModelLike
from workbench.compat.keras_private import steps_of_validation
from workbench.compat.libraries import is_a
from workbench.dry_run.data import may_fill_a_cache, rows_in
from workbench.dry_run.short_fit import as_if_whole
from workbench.dry_run.timing.loops import PATIENT_SHARE, Loops
from workbench.dry_run.timing.record import Place
from workbench.dry_run.timing.repetition import Repetition

_LEAST_STEPS = 3
_LEAST_SECONDS = 1.0  # for a call, however many are to come
_EPOCHS = 3  # that a fit's time is planned for
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


class TimedCall:
    """A pass of `evaluate` or `predict` over the data. Modes are "train", "test" and "predict"."""

    def __init__(
        self, loops: Loops, at: Place, model: ModelLike, given: Mapping[str, Any], share: float
    ) -> None:
        """`given` has the call's arguments, and `share` its part of the time that is left."""
        self.callbacks: Any = None  # its CallbackList; a callback's own calls have others
        self.steps: Repetition | None = None  # of the pass that runs
        self._loops = loops
        self._ledger = ledger = loops.ledger
        self.at = at
        self._model: Any = model
        self._given = given
        self._began = ledger.spent
        self._due_at = max(ledger.after_share_of_aim(share), self._began + _LEAST_SECONDS)
        self._finish_by = ledger.after_share_of_aim(1.5 * share)
        self._fused = int(np.asarray(model.steps_per_execution or 1))
        self._untraced = {mode for mode in _STOP_FLAGS if not getattr(model, f"{mode}_function")}
        self._mode = ""

    @property
    def repetitions(self) -> list[Repetition]:
        """Those that run, innermost first."""
        return [self.steps] if self.steps else []

    def begin(self, mode: str) -> None:
        steps = self.callbacks.params.get("steps")
        self._begin_pass(mode, steps, self._due_at, self._finish_by)

    def _begin_pass(self, mode: str, steps: int | None, due_at: float, finish_by: float) -> None:
        self._mode = mode
        length = math.ceil(steps / self._fused) if steps else None
        self._steps_in_call = steps / length if steps and length else self._fused
        if length is None:  # only a whole pass tells it
            finish_by = self._ledger.after_share_of_aim(PATIENT_SHARE)
        if not self._can_be_cut(mode):
            due_at = math.inf
        self.steps = Repetition(self._ledger, length, due_at, finish_by, _LEAST_STEPS)

    def _can_be_cut(self, mode: str) -> bool:
        if mode == "predict" and not _rows_of(self._given):
            return False  # what follows needs as many rows as a whole call gives
        return hasattr(self._model, _STOP_FLAGS[mode])  # Keras 2 stops only a training

    def end_step(self, mode: str) -> None:
        steps = self.steps
        if steps is None or steps.is_cut:
            return
        if mode in self._untraced:
            self._untraced.remove(mode)
            self._ledger.add(self.at, tracing=self._ledger.spent - self._began)
            self._ledger.add(self.at, traces=self._is_main(mode))
        if self._is_main(mode):
            self._ledger.add(self.at, steps=self._steps_in_call)
        if steps.is_due(steps.done + 1):
            self.cut_steps()
            setattr(self._model, _STOP_FLAGS[mode], True)

    def _is_main(self, mode: str) -> bool:
        return True

    def cut_steps(self) -> None:
        assert self.steps
        if self.steps.length is None:
            rate = self._fused * (self.steps.rate() or 0)
            what = f"the rest of each pass over the data at {place(*self.at.line)}"
            why = f"its length is unknown; it makes {rate:,.3g} steps per second"
            self._ledger.record.left_out[what] = why
        self.steps.cut(self.steps.done)

    def finish(self, result: Any) -> Any:
        """Return what the call would have given."""
        if self._mode != "predict" or not (self.steps and self.steps.is_cut):
            return result
        rows = np.arange(_rows_of(self._given))

        def repeated(part: Any) -> Any:
            indices = rows % part.shape[0]
            return part[indices] if isinstance(part, np.ndarray) else tf.gather(part, indices)

        with self._ledger.unbilled():
            return tf.nest.map_structure(repeated, result)

    def close(self) -> None:
        """Undo what it has changed in the model."""


class TimedFit(TimedCall):
    def __init__(
        self, loops: Loops, at: Place, model: ModelLike, given: Mapping[str, Any], share: float
    ) -> None:
        super().__init__(loops, at, model, given, share)
        self._own_callbacks = flat_callbacks(given.get("callbacks"))
        self._stoppers = [c for c in self._own_callbacks if is_a(c, "callbacks.EarlyStopping")]
        if self._stoppers:  # only running on shows where it stops
            self._due_at = self._ledger.after_share_of_aim(min(PATIENT_SHARE, 2 * share))
        frequency = given.get("validation_freq", 1)
        self._epochs = Repetition(
            self._ledger,
            given.get("epochs", 1) - given.get("initial_epoch", 0),
            self._due_at,
            self._finish_by,
            period=frequency if isinstance(frequency, int) else 1,
        )
        self._lengths: dict[str, int] = {}  # the steps of a whole pass, once one has shown them
        self._cut_modes: set[str] = set()
        self._held = contextlib.ExitStack()

    @property
    def repetitions(self) -> list[Repetition]:
        return [*super().repetitions, self._epochs]

    def _is_main(self, mode: str) -> bool:
        return mode == "train"

    def begin(self, mode: str) -> None:
        """Begin an epoch's steps, or its validation."""
        self._end_pass()
        if mode == "train":
            steps = self.callbacks.params.get("steps")
            data = self._given.get("x")
        else:
            steps = steps_of_validation(self._model)
            data = self._given.get("validation_data")
            if mode in self._untraced:
                self._began = self._ledger.spent
        steps = steps or self._lengths.get(mode)
        if mode == "train" and steps != 1:
            self._loops.note_long_fit()
        epochs_left = self._epochs.rounds_left or 1
        due_at = self._ledger.after_share(1 / min(epochs_left, _EPOCHS), self._due_at)
        finish_by = self._ledger.after_share(1 / min(epochs_left, 2), self._finish_by)
        if epochs_left > 1 and not self._epochs.done and may_fill_a_cache(data):
            finish_by = self._ledger.after_share_of_limit(PATIENT_SHARE)
        self._begin_pass(mode, steps, due_at, finish_by)

    def _end_pass(self) -> None:
        steps = self.steps
        self.steps = None
        if steps is None:
            return
        if self._mode in self._cut_modes:
            # With `steps_per_epoch` the data goes on where it was cut, and may run out early.
            if steps.length and steps.done < steps.length:
                steps.cut(steps.done)
        elif not steps.is_cut:
            self._lengths[self._mode] = steps.done * self._fused
            return
        if self._mode == "train" and steps.is_cut:
            self._model.stop_training = False  # that was to end the epoch, and not the training
        if self._mode not in self._cut_modes:
            self._cut_modes.add(self._mode)
            self._ledger.record.cut_epochs.add(self.at)
            self._stand_in_for_cache()

    def _stand_in_for_cache(self) -> None:
        """A cache fills only in a whole pass, so give the later passes batches from memory."""
        data: Any = self._given.get("x" if self._mode == "train" else "validation_data")
        is_cached = isinstance(data, tf.data.Dataset) and may_fill_a_cache(data)
        if self._epochs.rounds_left == 1 or not is_cached:
            return
        what = f"the stages after the cache of the data at {place(*self.at.line)}"
        self._ledger.record.left_out[what] = "there was no time to fill it"
        name = f"{self._mode}_function"
        real = getattr(self._model, name)
        with self._ledger.unbilled():
            held = data.take(2).cache().repeat()
            batches = iter(self._model.distribute_strategy.experimental_distribute_dataset(held))
            real(batches)
        setattr(self._model, name, lambda _: real(batches))
        self._held.callback(setattr, self._model, name, real)

    def before_epoch_end(self) -> None:
        self._end_pass()

    def after_epoch_end(self) -> None:
        epochs = self._epochs
        is_due = epochs.is_due(epochs.done + 1)
        # A callback that stops a training of shortened epochs says nothing about the real one.
        stops_wrongly = self._model.stop_training and self._cut_modes
        if stops_wrongly or (is_due and not self._model.stop_training):
            epochs.cut(epochs.done)
            self._model.stop_training = True

    def finish(self, result: Any) -> Any:
        if self._stoppers:
            self._book_early_stopping()
        if self._epochs.is_cut:
            as_if_whole(result, self._own_callbacks, self._given.get("epochs", 1))
        return result

    def _book_early_stopping(self) -> None:
        """Give the range from the earliest possible stop to none."""
        most = self._epochs.length or 1
        booked = most if self._epochs.is_cut else max(1, self._epochs.done)
        least = min(each.start_from_epoch + each.patience + 1 for each in self._stoppers)
        for (at, name), each_epoch in self._epochs.price(self._epochs.done).items():
            if name == "seconds" and each_epoch > 0:  # the lines of callbacks are among them
                less = each_epoch * max(0, booked - least)
                more = each_epoch * (most - booked)
                self._ledger.add(at, less=less, more=more, in_epochs=each_epoch * booked)
        self._ledger.add(self.at, epochs=booked)

    def close(self) -> None:
        self._held.close()


def _rows_of(given: Mapping[str, Any]) -> int:
    """Return the rows that a call of `predict` gives, or 0 unless its arguments tell."""
    return 0 if given.get("steps") else rows_in(given.get("x"))
