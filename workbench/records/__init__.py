"""Results, their statistics and their file format. Nothing here needs TensorFlow."""
