"""The kernel's side of each question that a user asks. Nothing here needs TensorFlow."""
