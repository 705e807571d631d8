"""What all questions share in the kernel: workers, paired turns and their statistics.

No TensorFlow.
"""
