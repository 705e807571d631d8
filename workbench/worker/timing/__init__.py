"""Timed training: bursts, their turns, and the experiments on parts of a step."""
