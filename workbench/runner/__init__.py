"""Processes: start them, let them take turns, watch their memory, stop them.

Knows nothing of TensorFlow.
"""
