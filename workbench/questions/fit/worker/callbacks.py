"""The user's callbacks in a real training."""

import io
from collections.abc import Callable
from typing import Any

import keras

from workbench.capture.callbacks import acts_on_training_batches, is_users_callback, watches_batches
from workbench.capture.holders import is_users_code
from workbench.compat.interfaces import Method, ModelLike


class Callbacks:
    def __init__(
        self, given: list[Any], model: ModelLike, epochs: int, steps: int | None, agree: Method
    ) -> None:
        """Only the chief is given callbacks, so the other tasks learn of them through `agree`."""
        self.given = given
        self._logs: dict[str, Any] = {}
        last = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: self._logs.update(logs))
        self.hooks = keras.callbacks.CallbackList(
            [*given, last], add_history=True, model=model, epochs=epochs, steps=steps, verbose=0
        )
        self.exist = agree(bool(given))
        self.watch_batches = agree(any(map(watches_batches, given)))
        self.act_on_batches = agree(any(map(acts_on_training_batches, given)))
        self.run_users_code = agree(
            any(is_users_callback(each) or is_users_code(each) for each in given)
        )

    def begin(self, is_resumed: bool) -> None:
        loggers = [
            each
            for each in self.given
            if isinstance(each, keras.callbacks.CSVLogger) and not each.append
        ]
        for logger in loggers:
            logger.append = is_resumed  # or else it would erase the earlier epochs
        self.hooks.on_train_begin()
        for logger in loggers:
            logger.append = False

    def end_epoch(self, epoch: int, logs: dict[str, Any]) -> dict[str, Any]:
        """Return the logs with what the callbacks have added, as the History of Keras has them."""
        self._logs = {}
        self.hooks.on_epoch_end(epoch, logs)
        return self._logs

    def restore(self, saved: list[dict[str, Any]]) -> None:
        """Take up the attributes in a checkpoint that has no `shared` state."""
        if [changes["class"] for changes in saved] == [type(each).__name__ for each in self.given]:
            for callback, changes in zip(self.given, saved, strict=True):
                vars(callback).update(changes["attributes"])


class ForwardedOutput(io.TextIOBase):
    """Replaces stdout, so that what callbacks print reaches the user."""

    def __init__(self, send: Callable[[str], None]) -> None:
        self._send = send
        self._partial_line = ""

    def write(self, text: str) -> int:
        lines, newline, self._partial_line = (self._partial_line + text).rpartition("\n")
        if newline:
            self._send(lines)
        return len(text)
