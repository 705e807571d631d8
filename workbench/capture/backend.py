"""Refuse a Keras that is not Keras 3 on TensorFlow, before anything imports TensorFlow for it."""

import os
import sys

from workbench.errors import WorkloadError


def check_backend() -> None:
    keras = sys.modules.get("keras")
    for backend in (os.environ.get("KERAS_BACKEND"), keras and keras.config.backend()):
        if backend and backend != "tensorflow":
            raise WorkloadError(
                f"Keras runs on the {backend} backend, and the workbench measures TensorFlow. "
                "Set KERAS_BACKEND=tensorflow before Keras is imported."
            )
    if os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in {"1", "true"}:
        raise WorkloadError("TF_USE_LEGACY_KERAS selects Keras 2, and the workbench needs Keras 3. Unset it.")
