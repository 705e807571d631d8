"""What `placement` runs beside TensorFlow."""

# They are imported for their handlers.
from workbench.questions.placement.worker import layer_chain, partitions  # noqa: F401
