"""What `diagnose` runs beside TensorFlow."""

from workbench.questions.diagnose.worker import inspection  # noqa: F401 - for the handlers
