"""The journal of files that the user's code made for real, where it had no private view.

The files are removed when the worker or snapshot that made them ends.
A journal lies in a worker's or a snapshot's folder. Its time of change is when its worker last ran,
so a file that is newer has since been written by someone else, and stays.
"""

import contextlib
import glob
import json
import os
import time
from pathlib import Path

NAME = "created"
_CLOCK_TICK = 20_000_000  # nanoseconds by which the times of files lag


def note(journal: Path, path: Path, ending: str = "") -> None:
    """Note a path that is about to be made. A glob as `ending` notes all new matches."""
    pattern = glob.escape(str(path)) + ending
    older = glob.glob(pattern) if ending else []  # noqa: PTH207 - Path.glob takes no absolute pattern
    with journal.open("a") as file:
        print(json.dumps([pattern, older, time.time_ns()]), file=file)


def _entries(journal: Path) -> list[tuple[str, list[str], int]]:
    try:
        return list(map(json.loads, journal.read_text().split("\n")[:-1]))
    except FileNotFoundError:
        return []


def listed(journal: Path) -> set[Path]:
    """Return the noted paths that exist, and what has been made within them.

    Older files were moved there.
    """
    found: set[Path] = set()
    entries = _entries(journal)
    began = min((noted for _, _, noted in entries), default=0) - _CLOCK_TICK
    for pattern, older, _ in entries:
        for path in (Path(name) for name in glob.glob(pattern) if name not in older):  # noqa: PTH207
            within = () if path.is_symlink() else path.rglob("*")
            found |= {path, *(part for part in within if _changed_at(part) > began)}
    return found


def _changed_at(path: Path) -> int:
    try:
        return path.lstat().st_ctime_ns
    except FileNotFoundError:
        return 0


def is_untouched(path: Path, journal: Path) -> bool:
    """Return whether nobody has written or moved the path since the journal's worker last ran.

    A path that another journal handed over has this journal's own time.
    """
    status, last_ran = path.lstat(), journal.stat().st_mtime_ns
    return status.st_ctime_ns <= last_ran or status.st_mtime_ns == last_ran


def beside(journal: Path) -> list[Path]:
    """List the journals of this kernel's other workers and snapshots."""
    return [other for other in journal.parents[1].glob(f"*/{NAME}") if other != journal]


def stamp(folder: Path) -> None:
    """Record that the folder's worker has run until now."""
    with contextlib.suppress(FileNotFoundError):
        os.utime(folder / NAME)


def remove(folder: Path) -> None:
    """Remove what the folder's journal lists.

    What another journal lists too is left to that one.
    """
    journal = folder / NAME
    if not journal.exists():
        return
    shared = {path: other for other in beside(journal) for path in listed(other)}
    for path in sorted(listed(journal), reverse=True):
        with contextlib.suppress(OSError):  # it is gone, or a folder that holds a newer file
            if path.is_dir() and not path.is_symlink():
                if path not in shared:
                    path.rmdir()
            elif is_untouched(path, journal) and path in shared:
                os.utime(path, ns=(shared[path].stat().st_mtime_ns,) * 2, follow_symlinks=False)
            elif is_untouched(path, journal):
                path.unlink()
    journal.unlink(missing_ok=True)
