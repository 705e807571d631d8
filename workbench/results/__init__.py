"""What all records share, and the results file. No TensorFlow."""
