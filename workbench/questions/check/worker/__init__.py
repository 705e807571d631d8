"""What `check` runs beside TensorFlow."""

from workbench.questions.check.worker import learning  # noqa: F401 - for the handlers
