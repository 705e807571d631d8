"""Make changes within a private view real: a download, or what a real training writes."""

import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from workbench.sandbox.caches import is_within
from workbench.sandbox.view import PrivateView

_EMPTIED = "user.overlay.opaque"


class Publisher:
    def __init__(self, view: PrivateView) -> None:
        self._view = view
        self._published: dict[Path, tuple[int, int, int]] = {}

    def publish(self, within: Sequence[Path] = (Path("/"),)) -> None:
        """Bring the real files in these folders up to date with this process's changes."""
        changes = {path: change for folder in within for path, change in self._changes(folder)}
        for path in sorted(self._published.keys() - changes.keys(), reverse=True):
            if is_within(path, within):
                del self._published[path]
                self._withdraw(path)
        for path, change in changes.items():
            status = change.lstat()
            version = (status.st_ino, status.st_mtime_ns, status.st_size)
            if self._published.get(path) != version:
                self._apply(change, self._view.real(path))
                self._published[path] = version

    def has_changes(self) -> bool:
        """Tell whether the view differs from the real files.

        A folder may have been copied only to write below it.
        """
        for path, change in self._changes(Path("/")):
            is_old_folder = change.is_dir() and self._view.real(path).is_dir()
            if not is_old_folder or _EMPTIED in os.listxattr(change):
                return True
        return False

    def _changes(self, within: Path) -> Iterator[tuple[Path, Path]]:
        """Yield each changed path, and the file that holds the change.

        A folder comes before what it holds.
        """
        for overlaid, upper in self._view.uppers.items():
            if overlaid == Path("/dev/shm"):  # semaphores
                continue
            if within.is_relative_to(overlaid):
                top = upper / within.relative_to(overlaid)
            elif overlaid.is_relative_to(within):
                top = upper
            else:
                continue
            for change in sorted(top.rglob("*")):
                yield overlaid / change.relative_to(upper), change

    def _withdraw(self, path: Path) -> None:
        real = self._view.real(path)
        if not real.is_dir():
            real.unlink(missing_ok=True)
        elif not any(real.iterdir()):
            real.rmdir()

    def _apply(self, change: Path, real: Path) -> None:
        mode = change.lstat().st_mode
        if stat.S_ISDIR(mode):
            real.mkdir(parents=True, exist_ok=True)
        elif stat.S_ISCHR(mode):  # an overlay's mark of a deletion
            if real.is_dir() and not real.is_symlink():
                shutil.rmtree(real)
            else:
                real.unlink(missing_ok=True)
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            real.parent.mkdir(parents=True, exist_ok=True)
            # With a draft, a crash leaves the older file whole.
            draft = real.with_name(f".{os.getpid()}.{real.name[-100:]}")
            shutil.copy2(change, draft, follow_symlinks=False)
            draft.replace(real)
