"""Make TensorFlow take GPU memory as it needs it, and not all at once.

This goes by variable, and not by `set_memory_growth`, so that it needs no TensorFlow and a script
can still configure its devices itself.
"""

import os

VARIABLE = "TF_FORCE_GPU_ALLOW_GROWTH"


def allow() -> None:
    """Allow it in a worker, whatever the user has set."""
    os.environ[VARIABLE] = "true"


def allow_unless_set() -> None:
    """Allow it in the user's own process, which would otherwise leave no GPU to the workers."""
    os.environ.setdefault(VARIABLE, "true")
