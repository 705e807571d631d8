"""Refuse a Keras that runs on another backend, before anything imports TensorFlow for it."""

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
