"""What `debug` runs beside TensorFlow."""

from workbench.questions.debug.worker import leaks, watch  # noqa: F401 - for the handlers
