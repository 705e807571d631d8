"""What `debug` runs beside TensorFlow."""
