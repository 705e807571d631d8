"""Every private name of TensorFlow and Keras that we use, and what differs between versions.

tests/compat fails by name when one goes.
"""
