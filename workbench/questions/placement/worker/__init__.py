"""What `placement` runs beside TensorFlow."""
