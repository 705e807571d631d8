"""What `profile` runs beside TensorFlow."""
