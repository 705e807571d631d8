"""`FileGuard`: without a private view, stop code before it changes a file, and note new ones."""

import os
import re
import shutil
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from workbench.compat import file_writers
from workbench.compat.hooks import Hooks
from workbench.runner import created
from workbench.sandbox import Stop
from workbench.sandbox.caches import download_caches, is_within
from workbench.sandbox.modes import HOW_TO_ALLOW
from workbench.sandbox.programs import before_programs

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
_NO_FILES = re.compile(r"/(proc|sys)/|/dev/(?!shm/)|/dev/shm/(sem\.|pym-|psm_)|.*/__pycache__(/|$)")
# The programs that only read, as notebooks and libraries call them. A shell's command must have no
# operator.
_READING = re.compile(
    r"(\S*/)?(cat|date|df|du|echo|fc-list|file|free|getconf|head|hostname|ldconfig -p|ls|lscpu"
    r"|nproc|nvcc --version|nvidia-smi|pwd|sysctl -n|tail|uname|wc|which|whoami"
    r"|git (describe|log|rev-parse)|pip (freeze|list|show))"
    r"( [^;&|<>`$\n]*)?"
)
# The modules that prepare a pool's new process.
_SPAWNERS = ("multiprocessing.spawn", "loky.backend.spawn", "joblib.externals.loky.backend.spawn")


class FileGuard(Hooks):
    def __init__(
        self,
        journal: Path,
        folders: Sequence[Path],
        stop: Stop,
        applies: Callable[[], bool] = lambda: True,
    ) -> None:
        """Guard the files in `folders`, whenever `applies` says so of the code that is running."""
        super().__init__()
        self.keeps_others_files = False  # those that other workers made may no longer be deleted
        self._journal = journal
        self._folders = folders
        self._stop = stop
        self._applies = applies
        self._own: set[Path] = set()
        self._makers: dict[Path, Path] = {}  # a file -> the journal that lists it
        self._lock = threading.RLock()
        handlers: dict[str, Callable[..., None]] = {
            "open": self._opening,
            "os.mkdir": lambda path, _mode, folder: self._make(_within(folder, path)),
            "os.rename": lambda source, target, *_: self.move(source, target),
        }
        for event in ("os.link", "os.symlink"):
            handlers[event] = lambda _source, path, *_: self._make(path)
        for event in ("os.truncate", "os.chmod", "os.chown", "os.utime"):
            handlers[event] = lambda path, *_: self.write(path)
        for event in ("os.remove", "os.rmdir", "shutil.rmtree"):
            handlers[event] = lambda path, folder=None: self.delete(_within(folder, path))
        self.listen(handlers)
        before_programs(self, self._starting)
        file_writers.watch(self, self)
        for module in _SPAWNERS:
            self.on_import(
                module, lambda spawn: self.around(spawn, "get_preparation_data", self._with_guard)
            )

    def _with_guard(self, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Add a guard of its own to the data that a pool's new process unpickles first."""
        return real(*args, **kwargs) | {"guard": _InChild(self._journal, self._folders)}

    def is_users(self, path: Any) -> bool:
        """Tell whether writing there would stop the code."""
        guarded = self._guarded(path, follow=True)
        return guarded is not None and guarded.exists() and not self._is_ours(guarded)

    def write(self, path: Any) -> None:
        if guarded := self._guarded(path, follow=True):
            self._claim(guarded, "change")

    def delete(self, path: Any) -> None:
        guarded = self._guarded(path, follow=False)
        if not (guarded and os.path.lexists(guarded)):
            return
        contents = [] if guarded.is_symlink() else sorted(guarded.rglob("*"))
        for each in (*contents, guarded):
            self._claim(each, "delete")
            if self.keeps_others_files and self._makers.get(each, self._journal) != self._journal:
                self._stop(f"delete {each}")

    def move(self, source: Any, target: Any) -> None:
        self.delete(source)
        if guarded := self._guarded(target, follow=False):
            self._claim(guarded, "replace")

    def make_folders(self, path: Any) -> None:
        if guarded := self._guarded(path, follow=True):
            for folder in (*reversed(guarded.parents), guarded):
                self._make(folder)

    def add_files(self, prefix: Any, *endings: str) -> None:
        """Note the new files of a library, whose names are known only as patterns."""
        if guarded := self._guarded(prefix, follow=True):
            self.make_folders(guarded.parent)
            for ending in endings:
                created.note(self._journal, guarded, ending)

    def _make(self, path: Any) -> None:
        """Check a call that changes nothing if the path exists."""
        guarded = self._guarded(path, follow=False)
        if guarded and not os.path.lexists(guarded):
            self._claim(guarded, "make")

    def _opening(self, path: Any, _mode: object, flags: int) -> None:
        if flags & os.O_EXCL:
            self._make(path)
        elif flags & _WRITING and not isinstance(path, int) and not os.path.isdir(path):  # noqa: PTH112
            self.write(path)

    def _starting(self, words: list[str]) -> None:
        command = " ".join(words)
        is_covered = not is_within(Path.cwd(), self._folders)
        is_missing = len(words) > 1 and not shutil.which(words[0])
        if not (is_covered or is_missing or _READING.fullmatch(command)) and self._applies():
            self._stop(f"run `{command}`, which may change any file")

    def _guarded(self, path: Any, follow: bool) -> Path | None:
        """Return the absolute path if it is one to guard.

        `follow` says whether a link stands for its target.
        """
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        name = os.fsdecode(path).removeprefix("file://")
        if not name or "://" in name:
            return None
        absolute = Path(name).absolute()
        if _NO_FILES.match(str(absolute)):
            return None
        absolute = absolute.resolve() if follow else absolute.parent.resolve() / absolute.name
        if absolute.is_relative_to(self._journal.parents[1].resolve()) or not self._applies():
            return None
        if is_within(absolute, self._folders) and not is_within(absolute, download_caches()):
            return absolute
        return None

    def _claim(self, path: Path, action: str) -> None:
        with self._lock:
            if path in self._own:
                return
            if os.path.lexists(path) and not self._is_ours(path):
                self._stop(f"{action} {path}")
            created.note(self._journal, path)
            self._own.add(path)

    def _is_ours(self, path: Path) -> bool:
        """Tell whether this worker has made the path, or another worker of this kernel."""
        if path in self._own:
            return True
        if path not in self._makers:
            journals = (self._journal, *created.beside(self._journal))
            self._makers = {
                made: journal for journal in journals for made in created.listed(journal)
            }
        maker = self._makers.get(path)
        if not maker:
            return False
        may_be_running = maker == self._journal or maker.parent.name.startswith("worker-")
        return may_be_running or path.is_dir() or created.is_untouched(path, maker)


@dataclass(frozen=True)
class _InChild:
    journal: Path
    folders: Sequence[Path]

    def __reduce__(self) -> tuple[Any, ...]:
        return FileGuard, (self.journal, self.folders, _refuse)


def _refuse(action: str) -> NoReturn:
    raise PermissionError(f"Stopped where a process of a pool would {action}. {HOW_TO_ALLOW}")


def _within(folder: int | None, path: Any) -> Any:
    """Return the path that a call means which names it from an open folder."""
    if folder is None or folder < 0:
        return path
    return Path(f"/dev/fd/{folder}").resolve() / os.fsdecode(path)
