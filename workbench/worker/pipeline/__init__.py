"""Changing a tf.data pipeline: the knobs, and the stand-ins that let a short burst speak for a long epoch."""
