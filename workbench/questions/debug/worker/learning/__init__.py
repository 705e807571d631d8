"""Faults of a training that runs: each check raises suspicions, and training both ways bears them out or not."""
