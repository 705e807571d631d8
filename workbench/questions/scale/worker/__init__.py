"""What `scale` runs beside TensorFlow."""

from workbench.questions.scale.worker import turns  # noqa: F401 - for the handlers
