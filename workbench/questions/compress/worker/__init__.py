"""What `compress` runs beside TensorFlow."""

# They are imported for their handlers.
from workbench.questions.compress.worker import making, preparing, timing  # noqa: F401
