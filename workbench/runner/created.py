"""The journal of files that the user's code made for real, where it had no private view. They go with their maker.

A journal lies in a worker's or a snapshot's folder. Its time of change is when its worker last ran, so a file that is
newer has since been written by someone else, and stays.
"""

import contextlib
import glob
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

NAME = "created"


def note(journal: Path, prefix: Path, exact: bool = True) -> None:
    """Note a path that is about to be made, or all new ones that begin with `prefix`."""
    pattern = glob.escape(str(prefix)) + ("" if exact else "*")
    older = [] if exact else glob.glob(pattern)  # noqa: PTH207 - Path.glob takes no absolute pattern
    with journal.open("a") as file:
        print(json.dumps([pattern, older]), file=file)


def listed(journal: Path) -> Iterator[Path]:
    """Yield the noted paths that exist."""
    with contextlib.suppress(FileNotFoundError):
        for line in journal.read_text().split("\n")[:-1]:
            pattern, older = json.loads(line)
            yield from (Path(path) for path in glob.glob(pattern) if path not in older)  # noqa: PTH207


def is_untouched(path: Path, journal: Path) -> bool:
    """Tell whether nobody has written the path since the journal's worker last ran."""
    return path.lstat().st_mtime_ns <= journal.stat().st_mtime_ns


def beside(journal: Path) -> list[Path]:
    """List the journals of this kernel's other workers and snapshots."""
    return [other for other in journal.parents[1].glob(f"*/{NAME}") if other != journal]


def stamp(folder: Path) -> None:
    """Record that the folder's worker has run until now."""
    with contextlib.suppress(FileNotFoundError):
        os.utime(folder / NAME)


def remove(folder: Path) -> None:
    """Remove what the folder's journal lists. What another journal lists too is left to that one."""
    journal = folder / NAME
    if not journal.exists():
        return
    shared = {path: other for other in beside(journal) for path in _with_contents(listed(other))}
    for path in sorted(_with_contents(listed(journal)), reverse=True):
        with contextlib.suppress(OSError):  # it is gone, or a folder that holds a newer file
            if path.is_dir() and not path.is_symlink():
                if path not in shared:
                    path.rmdir()
            elif is_untouched(path, journal) and path in shared:
                os.utime(path, ns=(shared[path].stat().st_mtime_ns,) * 2)
            elif is_untouched(path, journal):
                path.unlink()
    journal.unlink(missing_ok=True)


def _with_contents(paths: Iterable[Path]) -> set[Path]:
    found = set(paths)
    return found.union(*(folder.rglob("*") for folder in found if not folder.is_symlink()))
