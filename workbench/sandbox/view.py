"""A private view of all files: an overlay over each file system, in a new mount namespace.

What the process and its children write or delete goes into a folder of changes, with a part for
each overlay. The changes of an earlier process can lie beneath, so that a burst sees what the
script wrote.
"""

import contextlib
import errno
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from workbench.sandbox import linux
from workbench.sandbox.caches import is_within

_KERNELS_OWN = (Path("/proc"), Path("/sys"), Path("/dev"))
_SHARED_MEMORY = Path("/dev/shm")
_SMALL_FILE = 1_000_000


class PrivateView:
    """Raises OSError where the system allows none, and then leaves the files as they were."""

    def __init__(
        self, folder: Path, changes: Path, earlier: Path | None, real: Sequence[Path]
    ) -> None:
        """`folder` is for the mounts, and `real` lists the folders that are still written to."""
        self.uppers: dict[Path, Path] = {}  # an overlaid folder -> where its changes go
        self.uncovered: list[Path] = []  # folders that take no overlay, such as those on FAT
        self._folder = folder
        self._changes = changes
        self._earlier = earlier
        changes.mkdir(mode=0o700, exist_ok=True)
        self._root = self._new_folder()
        self._mounts = {Path(mount.mountpoint): mount for mount in psutil.disk_partitions(all=True)}
        if Path("/") not in self._mounts:
            raise OSError(0, "the system does not list its file systems")
        linux.unshare(linux.NEW_MOUNTS)
        linux.stop_sharing_mounts()
        # This trial fails if no overlay can work.
        self._mount_overlay(self._new_folder(), [self._new_folder()], self._new_folder())
        for point in sorted(self._mounts):
            self._cover_mount(point)
        for path in [*_sockets(), *real]:
            self._pass_through(path)
        self._real_root = os.open("/", os.O_RDONLY)
        working_folder = Path.cwd()
        self._seen(working_folder).mkdir(parents=True, exist_ok=True)
        os.chroot(self._root)
        os.chdir(working_folder)
        os.rename = _moving(os.rename)
        os.replace = _moving(os.replace)

    def real(self, path: Path) -> Path:
        """Return a name under which this process reaches the real file at an absolute path."""
        return Path(f"/proc/self/fd/{self._real_root}{path}")

    def _seen(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="view-", dir=self._folder))

    def _cover_mount(self, point: Path) -> None:
        mount = self._mounts[point]
        if point in _KERNELS_OWN:
            linux.bind(point, self._seen(point))
        elif point != _SHARED_MEMORY and is_within(point, _KERNELS_OWN):
            return
        elif mount.fstype == "autofs":
            # What it mounts later must arrive, and a look at it may wait for a server.
            self._leave_uncovered(point)
        elif not os.path.lexists(self._seen(point)):
            # A later mount hides it, or the script has deleted it.
            return
        elif "ro" in mount.opts.split(","):
            linux.bind(point, self._seen(point))
        # Unlike those of Path, these tests do not raise for a server that is gone.
        elif os.path.isfile(point):  # noqa: PTH113
            linux.bind(point, self._seen(point), read_only=True)
        elif os.path.isdir(point):  # noqa: PTH112
            self._cover(point)

    def _cover(self, folder: Path) -> None:
        try:
            self._overlay(folder, folder)
        except OSError:
            # Without privileges, no overlay may hide the mounts within a folder.
            has_mounts = any(folder in point.parents for point in self._mounts)
            if has_mounts and os.access(folder, os.R_OK | os.X_OK):
                self._cover_each_entry(folder)
            else:
                self._leave_uncovered(folder)

    def _leave_uncovered(self, folder: Path) -> None:
        # A folder that we cannot reach, the user's code cannot reach either.
        with contextlib.suppress(PermissionError, FileNotFoundError):
            linux.bind(folder, self._seen(folder))
            self.uncovered.append(folder)

    def _cover_each_entry(self, folder: Path) -> None:
        """Overlay a copy of the folder's listing, and then each entry by itself."""
        listing = self._new_folder()
        folders = []
        large_files = []
        for entry in folder.iterdir():
            copy = listing / entry.name
            if entry.is_symlink():
                copy.symlink_to(entry.readlink())
            elif entry.is_dir():
                copy.mkdir()
                folders.append(entry)
            elif not entry.is_file():
                copy.touch()
            elif entry.stat().st_size < _SMALL_FILE and os.access(entry, os.R_OK):
                shutil.copy2(entry, copy)
            else:
                copy.touch()
                large_files.append(entry)
        self._overlay(folder, listing)
        for entry in folders:
            if entry not in self._mounts and self._seen(entry).is_dir():
                self._cover(entry)
        for entry in large_files:
            if self._seen(entry).is_file():
                linux.bind(entry, self._seen(entry), read_only=True)

    def _overlay(self, folder: Path, lower: Path) -> None:
        name = hashlib.sha256(bytes(folder)).hexdigest()[:16]
        upper = self._changes / name
        upper.mkdir(exist_ok=True)
        _prepare_foreign_folders(folder, upper)
        earlier = []
        if self._earlier and any(self._earlier.glob(f"{name}/*")):
            earlier.append(self._earlier / name)
        try:
            self._mount_overlay(self._seen(folder), [*earlier, lower], upper)
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
            # One layer may not lie within another, and this hides that it does.
            mirror = self._new_folder()
            self._mount_overlay(mirror, [lower], self._new_folder())
            self._mount_overlay(self._seen(folder), [*earlier, mirror], upper)
        self.uppers[folder] = upper

    def _mount_overlay(self, target: Path, lowers: list[Path], upper: Path) -> None:
        with contextlib.ExitStack() as stack:

            def named(folder: Path) -> str:  # commas and colons in a path would end the option
                descriptor = os.open(folder, os.O_PATH)
                stack.callback(os.close, descriptor)
                return f"/proc/self/fd/{descriptor}"

            layers = f"lowerdir={':'.join(map(named, lowers))},upperdir={named(upper)}"
            # Unless it is volatile, the end of each worker would flush the whole disk.
            options = f"userxattr,volatile,{layers},workdir={named(self._new_folder())}"
            linux.mount("overlay", target, "overlay", options=options)

    def _pass_through(self, path: Path) -> None:
        # A link could lead out of the view, and the mount would then miss it.
        path = path.resolve()
        seen = self._seen(path)
        if path.is_dir():
            seen.mkdir(parents=True, exist_ok=True)
        if seen.exists():
            linux.bind(path, seen, recursive=False)


def _sockets() -> list[Path]:
    """List the sockets of local servers, such as a database.

    Through an overlay they refuse every connection.
    """
    rows = (line.split(maxsplit=7) for line in Path("/proc/net/unix").read_bytes().splitlines())
    paths = {os.fsdecode(row[7]) for row in rows if len(row) == 8 and row[7].startswith(b"/")}
    return [Path(path) for path in paths if os.access(path, os.W_OK) and Path(path).is_socket()]


def _prepare_foreign_folders(overlaid: Path, upper: Path) -> None:
    """Make the usual folders ahead in an overlay's changes, for a user without privileges.

    The overlay could not copy a folder of another owner or group, as it must to write below it.
    """
    for folder in (Path.cwd(), Path.home().resolve(), Path(tempfile.gettempdir()).resolve()):
        if os.geteuid() and folder.is_relative_to(overlaid) and folder.is_dir():
            (upper / folder.relative_to(overlaid)).mkdir(parents=True, exist_ok=True)


def _moving(rename: Callable[..., None]) -> Callable[..., None]:
    """Wrap `rename`: an overlay cannot rename an older folder, nor move a file into another."""

    @functools.wraps(rename)
    def move(src: Any, dst: Any, **folders: Any) -> None:
        try:
            rename(src, dst, **folders)
        except OSError as error:
            if error.errno != errno.EXDEV or folders:
                raise
            source = Path(os.fsdecode(src))
            target = Path(os.fsdecode(dst))
            if source.is_symlink() or not source.is_dir():
                target.unlink(missing_ok=True)
                shutil.copy2(source, target, follow_symlinks=False)
                source.unlink()
                return
            if target.exists():
                target.rmdir()
            shutil.copytree(source, target, symlinks=True)
            shutil.rmtree(source)

    return move
