"""What the kernel and its workers say to each other.

Both sides import it, so it needs no TensorFlow.
"""
