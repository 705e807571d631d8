"""Rules about the training steps that `debug` watches. They run in a worker."""
