"""What `compress` runs beside TensorFlow."""
