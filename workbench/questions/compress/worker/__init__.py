"""What `compress` runs beside TensorFlow."""

from workbench.questions.compress.worker import making, timing  # noqa: F401 - for the handlers
