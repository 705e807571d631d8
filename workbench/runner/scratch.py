"""This process's private folder for snapshots and logs."""

import atexit
import contextlib
import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path

from workbench.runner import created

if sys.platform != "win32":
    import fcntl

_PREFIX = "tf-workbench-scratch-"


def refuse_windows() -> None:
    """Raise an error on Windows.

    Workers need signals, process groups and locks that Windows lacks.
    Reading results needs none of them.
    """
    if sys.platform == "win32":
        raise OSError(
            "On Windows, tf-workbench measures only within WSL2, as TensorFlow also needs for a"
            " GPU. Run `wsl --install`, and install it there. wb.load, wb.replay and `workbench"
            " report` work without it."
        )


@functools.cache
def scratch_folder() -> Path:
    """Return the folder, which is made on first use and readable by its owner alone.

    A lock on it shows that its process is alive.
    """
    refuse_windows()
    remove_abandoned()
    # Lock it before giving it the prefix, or `remove_abandoned` in another process could delete it.
    fresh = Path(tempfile.mkdtemp(prefix="tf-workbench-new-"))
    fcntl.flock(os.open(fresh, os.O_RDONLY), fcntl.LOCK_EX)
    folder = fresh.rename(fresh.with_name(_PREFIX + fresh.name.rpartition("-")[2]))
    owner = os.getpid()
    atexit.register(lambda: remove_folder(folder) if os.getpid() == owner else None)
    return folder


def new_folder(prefix: str) -> Path:
    scratch_folder().mkdir(mode=0o700, exist_ok=True)  # the system clears old temporary files
    return Path(tempfile.mkdtemp(prefix=prefix, dir=scratch_folder()))


def remove_folder(folder: Path) -> None:
    """Remove a folder of ours, and the files elsewhere that its journals list."""
    for journal in (*folder.glob(f"*/{created.NAME}"), folder / created.NAME):
        created.remove(journal.parent)
    for parent, children, _ in os.walk(folder):
        for child in (Path(parent, name) for name in children):
            with contextlib.suppress(OSError):
                if not child.is_symlink():
                    # An overlay leaves folders that not even their owner may enter.
                    child.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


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
                remove_folder(folder)
        except BlockingIOError:
            pass  # in use
        finally:
            os.close(descriptor)
