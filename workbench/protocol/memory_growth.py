"""Have TensorFlow take GPU memory as it needs it, so that the kernel and workers can share a GPU.

It is set by a variable, and not by `set_memory_growth`. That needs no import of TensorFlow, and a
script can still configure its devices itself.
"""

import os

VARIABLE = "TF_FORCE_GPU_ALLOW_GROWTH"


def allow() -> None:
    """Turn it on in one of the user's processes, unless they have chosen otherwise."""
    os.environ.setdefault(VARIABLE, "true")


def force() -> None:
    """Turn it on in a worker."""
    os.environ[VARIABLE] = "true"
