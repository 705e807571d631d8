"""What `scale` runs beside TensorFlow."""
