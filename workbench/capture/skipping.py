"""Pass over the training before the one that is to be taken, and keep the user's files from its untrained weights."""

import contextlib
import math
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from workbench.capture.arguments import flat_callbacks
from workbench.compat import libraries
from workbench.compat.libraries import is_a, library_of, overrides

NOTE = "The earlier training was skipped, so the weights are untrained. Speed and memory hold; what is learnt does not."


def skipped_fit(model: Any, named: Mapping[str, Any]) -> Any:
    """Evaluate one batch, which builds the model, and return a History of the usual length with those values."""
    logs = {"loss": math.nan}
    if overrides(model, "test_step") or not overrides(model, "train_step"):
        data = {name: named[name] for name in ("x", "y", "sample_weight", "batch_size") if name in named}
        logs = model.evaluate(**data, steps=1, verbose=0, return_dict=True)
    if "validation_data" in named or named.get("validation_split"):
        logs |= {f"val_{name}": value for name, value in logs.items()}
    history = model.history = library_of(model).callbacks.History()
    history.set_model(model)
    history.epoch = list(range(named.get("initial_epoch", 0), named.get("epochs", 1)))
    history.history = {name: [value] * len(history.epoch) for name, value in logs.items()}
    for callback in flat_callbacks(named.get("callbacks")):  # later lines may load what it would have saved
        if is_a(callback, "callbacks.ModelCheckpoint") and "{" not in (path := os.fspath(callback.filepath)):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            (model.save_weights if callback.save_weights_only else model.save)(path)
    return history


def guard_files(stack: contextlib.ExitStack) -> None:
    """Until `stack` closes, a save replaces no file, and what it writes is removed then."""

    def guarded(save: Any) -> Any:
        def call(owner: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
            path = Path(filepath).absolute()
            if _files_of(path):
                return None
            stack.callback(_remove, path)
            return save(owner, filepath, *args, **kwargs)

        return call

    saves = [(library.Model, name) for library in libraries.loaded() for name in ("save", "save_weights", "export")]
    for owner, name in (*saves, (keras.saving, "save_model"), (keras.models, "save_model"), (tf.saved_model, "save")):
        stack.enter_context(mock.patch.object(owner, name, guarded(getattr(owner, name))))
    for owner, name in ((tf.train.Checkpoint, "save"), (tf.train.CheckpointManager, "save")):
        stack.enter_context(mock.patch.object(owner, name, lambda *_, **__: ""))


def _files_of(path: Path) -> list[Path]:
    """A checkpoint of TensorFlow is several files that begin with its name."""
    parts = (
        each for each in path.parent.glob("*.*") if each.name.startswith((f"{path.name}.index", f"{path.name}.data-"))
    )
    return [*filter(Path.exists, [path]), *parts]


def _remove(path: Path) -> None:
    for file in _files_of(path):
        shutil.rmtree(file) if file.is_dir() else file.unlink()
