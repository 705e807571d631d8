"""Run a loop that was written by hand, and make graphs of its step."""
