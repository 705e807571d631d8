"""Rules about what `diagnose` has timed. They run in the kernel, without TensorFlow."""
