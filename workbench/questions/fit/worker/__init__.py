"""What `fit` runs beside TensorFlow."""

from workbench.questions.fit.worker import training  # noqa: F401 - for the handlers
