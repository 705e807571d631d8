"""What one worker has found out about a snapshot, kept for the later ones."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from typing import TypeVar

from workbench.capture.workload import Workload, replacing

T = TypeVar("T")


def remembered(workload: Workload, key: object, find: Callable[[], T]) -> T:
    """What `find` gives. None is not kept."""
    path = (
        workload.folder
        / f"found-{hashlib.sha256(ascii((key, workload.fingerprints())).encode()).hexdigest()[:16]}"
    )
    with contextlib.suppress(FileNotFoundError):
        kept: T = pickle.loads(path.read_bytes())
        return kept
    if (found := find()) is not None:
        with replacing(path) as file:
            pickle.dump(found, file)
    return found
