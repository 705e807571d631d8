"""What `check` runs beside TensorFlow."""
