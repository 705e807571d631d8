"""`Files`: how one worker keeps the user's files from harm.

It takes a private view if it can, and a guard if not.
"""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from workbench.runner import created
from workbench.sandbox import Stop
from workbench.sandbox.caches import apart_from_the_work, download_caches
from workbench.sandbox.guard import FileGuard
from workbench.sandbox.modes import VARIABLE, Mode
from workbench.sandbox.publishing import Publisher
from workbench.sandbox.view import PrivateView

CHANGES = "files"  # the folder of a snapshot that holds what its script wrote and deleted
_HAS_CHANGES = "has-changes"
_logger = logging.getLogger(__name__)


class Files:
    def __init__(self, folder: Path, snapshot: Path, mode: Mode, stop: Stop) -> None:
        """`folder` is the worker's own.

        Nothing is protected until one of the `enter` methods is called.
        """
        self.stop = stop
        self.guard: FileGuard | None = None
        self.no_view = ""  # why there is none
        self._folder = folder
        self._snapshot = snapshot
        self._mode = mode
        self._own_changes = folder / CHANGES
        self._scripts_changes = snapshot / CHANGES
        self._publisher: Publisher | None = None
        self._journal = folder / created.NAME

    def enter_for_script(self) -> None:
        """Protect the files, and keep the changes in the snapshot."""
        self._protect(self._scripts_changes, None)

    def enter_for_burst(self) -> None:
        """Protect the files, and show them as the snapshot's script left them."""
        self._protect(self._own_changes, self._scripts_changes)

    def enter_for_dry_run(self, from_scratch: bool) -> None:
        """Protect the files, and show them as for a burst unless `from_scratch`.

        Where writes are allowed, that ends with `protect_from_now`.
        """
        enter = self._enter_view if self._mode == "real" else self._protect
        enter(self._own_changes, None if from_scratch else self._scripts_changes)

    def enter_for_real_training(self, checkpoints: Sequence[Path]) -> None:
        """Show the files as the script left them.

        `publish` makes this process's own changes real.
        """
        if (self._scripts_changes / _HAS_CHANGES).exists():
            real = apart_from_the_work(checkpoints)
            self._enter_view(self._own_changes, self._scripts_changes, real)

    def protect_from_now(self) -> FileGuard | None:
        """Keep a shortened model from replacing the user's files, even if they allow writes."""
        if not (self._publisher or self.guard):
            self._start_guard([Path("/")])
        if self.guard:
            self.guard.keeps_others_files = True
        return self.guard

    @property
    def is_private(self) -> bool:
        return bool(self._publisher) and not self.guard

    def publish(self) -> None:
        if self._publisher:
            self._publisher.publish()

    def keep_for_snapshot(self) -> None:
        """Keep the downloads into caches that are new, and leave new files to the snapshot."""
        if self._publisher:
            self._publisher.publish(download_caches())
            if self._publisher.has_changes():
                (self._scripts_changes / _HAS_CHANGES).touch()
        if self._journal.exists():
            (self._snapshot / created.NAME).write_bytes(self._journal.read_bytes())

    def _protect(self, changes: Path, earlier: Path | None) -> None:
        if self._mode == "real":
            return
        if uncovered := self._enter_view(changes, earlier):
            self._start_guard(uncovered)

    def _enter_view(
        self, changes: Path, earlier: Path | None, real: Sequence[Path] = ()
    ) -> list[Path]:
        """Return the folders that are left without a private view."""
        sys.dont_write_bytecode = True
        if self._mode == "guarded":
            self.no_view = f"{VARIABLE} is guarded"
            return [Path("/")]
        try:
            real = [self._folder.parent, *download_caches(), *real]
            view = PrivateView(self._folder, changes, earlier, real)
        except OSError as error:
            _logger.debug("There is no private view of the files.", exc_info=True)
            self.no_view = error.strerror or str(error)
            return [Path("/")]
        self._publisher = Publisher(view)
        self.no_view = "their file system takes no overlay"
        return view.uncovered

    def _start_guard(self, folders: list[Path]) -> None:
        self.guard = FileGuard(self._journal, folders, lambda action: self.stop(action))
