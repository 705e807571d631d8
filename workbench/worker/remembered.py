"""What one worker has found out about a snapshot, kept for the later ones."""

import contextlib
import hashlib
import os
import pickle
from collections.abc import Callable
from typing import TypeVar

from workbench.capture.workload import Workload

T = TypeVar("T")


def remembered(workload: Workload, key: object, find: Callable[[], T]) -> T:
    """What `find` gives. None is not kept."""
    path = workload.folder / f"found-{hashlib.sha256(ascii((key, workload.fingerprints())).encode()).hexdigest()[:16]}"
    with contextlib.suppress(FileNotFoundError):
        kept: T = pickle.loads(path.read_bytes())
        return kept
    if (found := find()) is not None:
        (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(pickle.dumps(found))  # others may be at it too
        draft.replace(path)
    return found
