"""What `diagnose` runs beside TensorFlow."""
