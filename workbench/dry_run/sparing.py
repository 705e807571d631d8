"""Without a private view, pass over the saves of a shortened model that would stop the code."""

import os
from typing import Any

from workbench.sandbox.guard import FileGuard


def spare_saved_files(guard: FileGuard) -> None:
    """Keep Keras and TensorFlow from replacing a saved model, a checkpoint or a CSV log.

    It holds while the guard is on.
    """

    def save(real: Any, saved: Any, /, *args: Any, **kwargs: Any) -> Any:
        by_name = filter(None, map(kwargs.get, ("filepath", "export_dir", "file_prefix")))
        path = args[0] if args else next(by_name, None)
        if guard.is_users(path) or guard.is_users(f"{path}.index"):
            return path
        return real(saved, *args, **kwargs)

    def logging(logger: Any, *_: Any, **__: Any) -> None:
        if guard.is_users(logger.filename):
            guard.callback(setattr, logger, "filename", logger.filename)
            logger.filename = os.devnull

    def in_keras(keras: Any) -> None:
        for owner, names in (
            (keras.Model, ("save", "save_weights", "export")),
            (keras.saving, ("save_model", "save_weights")),
            (keras.models, ("save_model",)),
        ):
            for name in names:
                if hasattr(owner, name):
                    guard.around(owner, name, save)
        guard.before(keras.callbacks.CSVLogger, "on_train_begin", logging)

    def in_tensorflow(tf: Any) -> None:
        guard.around(tf.saved_model, "save", save)
        guard.around(tf.train.Checkpoint, "write", save)
        # These also rewrite the list of checkpoints.
        for owner in (tf.train.Checkpoint, tf.train.CheckpointManager):
            guard.around(owner, "save", lambda *_, **__: "")

    guard.on_import("keras", in_keras)
    guard.on_import("tf_keras", in_keras)
    guard.on_import("tensorflow", in_tensorflow)
