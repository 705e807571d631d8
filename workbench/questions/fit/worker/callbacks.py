"""The user's callbacks in a real training, and the state that they build up."""

import copy
import io
import pickle
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from workbench.capture.arguments import watches_batches


class Callbacks:
    def __init__(self, given: list[Any], model: Any, epochs: int, steps: int | None) -> None:
        self.given = given
        self._at_start = [_plain_attributes(callback) for callback in given]
        self.hooks = keras.callbacks.CallbackList(
            list(given), add_history=True, model=model, epochs=epochs, steps=steps, verbose=0
        )
        self.watch_batches = any(map(watches_batches, given))

    def begin(self, saved: list[dict[str, Any]] | None) -> None:
        """`saved` is what `changes` gave at a checkpoint."""
        for callback in self.given if saved is not None else ():
            if isinstance(callback, keras.callbacks.CSVLogger):
                callback.append = True  # it would erase the earlier epochs
        self.hooks.on_train_begin()
        if saved and [changes["class"] for changes in saved] == [type(each).__name__ for each in self.given]:
            for callback, changes in zip(self.given, saved, strict=True):
                vars(callback).update(changes["attributes"])

    def changes(self) -> list[dict[str, Any]]:
        found = []
        for callback, before in zip(self.given, self._at_start, strict=True):
            now = _plain_attributes(callback).items()
            new = {name: value for name, value in now if pickle.dumps(value) != pickle.dumps(before.get(name, ...))}
            found.append({"class": type(callback).__name__, "attributes": new})
        return found


def _plain_attributes(callback: Any) -> dict[str, Any]:
    kept = {name: value for name, value in vars(callback).items() if name != "params" and _is_plain(value)}
    kept.pop("_model", None)
    return copy.deepcopy(kept)


def _is_plain(value: object) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))  # type: ignore[call-overload]
    if type(value) is dict:
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "fiub"
    return value is None or type(value) in (bool, int, float, str)


class ForwardedOutput(io.TextIOBase):
    """Replaces stdout, so that what callbacks print reaches the user."""

    def __init__(self, send: Callable[[str], None]) -> None:
        self._send, self._partial_line = send, ""

    def write(self, text: str) -> int:
        lines, newline, self._partial_line = (self._partial_line + text).rpartition("\n")
        if newline:
            self._send(lines)
        return len(text)
