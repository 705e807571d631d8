"""Changes to a tf.data pipeline: caches, seeds, and small versions from which a burst estimates a long epoch."""
