"""Every private name of TensorFlow and Keras that we use. tests/compat fails by name when one goes."""
