"""Training loops that are written by hand: find one, take its step, and find what that step uses."""
