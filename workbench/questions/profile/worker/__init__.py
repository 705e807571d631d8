"""What `profile` runs beside TensorFlow."""

from workbench.questions.profile.worker import profiling, serving  # noqa: F401 - for the handlers
