"""Changes to a tf.data pipeline: caches, seeds, and small versions that stand for an epoch."""
