"""What `fit` runs beside TensorFlow."""

from workbench.questions.fit.worker import keeping, training  # noqa: F401 - for the handlers
