"""What one worker has found out about a snapshot, kept for the later ones."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from typing import TypeVar

from workbench.capture.workload import Workload, replacing

T = TypeVar("T")


def remembered(workload: Workload, key: object, find: Callable[[], T]) -> T:
    """Return what `find` gives, or what it gave in an earlier worker. None is not kept."""
    digest = hashlib.sha256(ascii((key, workload.fingerprints())).encode())
    path = workload.folder / f"found-{digest.hexdigest()[:16]}"
    with contextlib.suppress(FileNotFoundError):
        kept: T = pickle.loads(path.read_bytes())
        return kept
    found = find()
    if found is not None:
        with replacing(path) as file:
            pickle.dump(found, file)
    return found
