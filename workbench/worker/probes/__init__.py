"""Measurements other than speed, each in a worker of its own."""
