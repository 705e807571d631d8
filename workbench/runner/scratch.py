"""This process's private folder for snapshots and logs."""

import atexit
import fcntl
import functools
import os
import shutil
import tempfile
from pathlib import Path

_PREFIX = "tf-workbench-scratch-"


@functools.cache
def scratch_folder() -> Path:
    """Made on first use, readable by its owner alone. A lock on it shows that its process is alive."""
    remove_abandoned()
    # Lock it before giving it the prefix, or `remove_abandoned` in another process could delete it.
    fresh = Path(tempfile.mkdtemp(prefix="tf-workbench-new-"))
    fcntl.flock(os.open(fresh, os.O_RDONLY), fcntl.LOCK_EX)
    folder = fresh.rename(fresh.with_name(_PREFIX + fresh.name.rpartition("-")[2]))
    owner = os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return folder


def new_folder(prefix: str) -> Path:
    scratch_folder().mkdir(mode=0o700, exist_ok=True)  # the system clears old temporary files
    return Path(tempfile.mkdtemp(prefix=prefix, dir=scratch_folder()))


def remove_abandoned() -> None:
    """Clear what this user's killed processes left behind."""
    for folder in Path(tempfile.gettempdir()).glob(_PREFIX + "*"):
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError:
            continue
        try:
            if os.fstat(descriptor).st_uid == os.getuid():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)
        except BlockingIOError:
            pass  # in use
        finally:
            os.close(descriptor)
