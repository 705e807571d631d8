"""What `placement` runs beside TensorFlow."""

from workbench.questions.placement.worker import layer_chain, partitions  # noqa: F401 - for the handlers
