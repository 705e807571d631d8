"""Real training: the loop, its data, its callbacks and its checkpoints."""
