"""What `fit` runs beside TensorFlow."""
