"""`ResultLog`: a Workbench's results, and the file that they are saved to by themselves."""

import os
import threading
from pathlib import Path

from workbench.errors import BadValueError
from workbench.questions.code.record import Code
from workbench.results.base import Result
from workbench.results.entries import not_among
from workbench.results.files import check_writable
from workbench.results.first_look import FirstLook
from workbench.results.results_file import Results, entries_in, save


def _topic(entry: Result) -> object:
    """Return what the entry is about if only the latest on that is kept, or else None.

    That holds for the code for a Config, and for the first look at a model.
    """
    if isinstance(entry, Code):
        return entry.config
    return entry.snapshot.fingerprint if isinstance(entry, FirstLook) else None


class ResultLog:
    def __init__(self) -> None:
        self.autosave_problem = ""  # why the latest change was not saved
        self._results: list[Result] = []
        self._latest: dict[object, Result] = {}  # by topic
        # The place, the old and the new, for `undo`.
        self._replaced: list[tuple[int, Result, Result | None]] = []
        self._taken_up: set[str] = set()  # the snapshots of the results that came from a file
        # These were removed or replaced on purpose, so a file need not keep them.
        self._given_up: list[Result] = []
        self._file: Path | None = None
        self._lock = threading.RLock()

    @property
    def results(self) -> Results:
        with self._lock:
            return Results(
                list(self._results),
                [entry for entry in self._latest.values() if isinstance(entry, Code)],
                [look for look in self.looks if not look.is_clean],
            )

    @property
    def looks(self) -> list[FirstLook]:
        with self._lock:
            return [entry for entry in self._latest.values() if isinstance(entry, FirstLook)]

    def is_taken_up(self, result: Result) -> bool:
        return result.snapshot.id in self._taken_up

    def add(self, result: Result) -> None:
        with self._lock:
            topic = _topic(result)
            if topic is None:
                self._results.append(result)
            elif topic not in self._latest:
                self._latest[topic] = result
            elif getattr(result, "status", "ok") != "cancelled":
                self._given_up.append(self._latest.pop(topic))
                self._latest[topic] = result
            self._autosave()

    def replace(self, old: Result, new: Result | None) -> None:
        with self._lock:
            place = self._place_of(old)
            self._results[place : place + 1] = [new] if new else []
            self._given_up.append(old)
            self._replaced.append((place, old, new))
            self._autosave()

    @property
    def can_undo(self) -> bool:
        return bool(self._replaced)

    def undo(self) -> None:
        """Take back the latest `replace` that still stands."""
        with self._lock:
            place, old, new = self._replaced.pop()
            if new:
                self._results[self._place_of(new)] = old
                self._given_up.append(new)
            else:
                self._results.insert(place, old)
            self._autosave()

    def _place_of(self, result: Result) -> int:
        return next(place for place, kept in enumerate(self._results) if kept is result)

    def save(self, path: str | os.PathLike[str]) -> Path:
        with self._lock:
            return save(self.results, path, self._given_up)

    def start_autosave(self, path: str | os.PathLike[str]) -> list[Result]:
        """Take up the results in the file and return those.

        From now on, every change is saved to it.
        """
        file = check_writable(path).absolute()
        with self._lock:
            new = self._take_up(file)
            self._file = self.save(file)
        return new

    def _take_up(self, file: Path) -> list[Result]:
        known = [*self._results, *self._latest.values(), *self._given_up]
        new = not_among(entries_in(file), known)
        self._taken_up |= {entry.snapshot.id for entry in new}
        for entry in reversed(new):
            topic = _topic(entry)
            if topic is None:
                self._results.insert(0, entry)
            elif topic in self._latest:
                self._given_up.append(entry)
            else:
                self._latest = {topic: entry} | self._latest
        return new

    def _autosave(self) -> None:
        self.autosave_problem = ""
        if self._file:
            try:
                self._take_up(self._file)  # another Workbench may save to the same file
                self.save(self._file)
            except (OSError, BadValueError) as error:
                self.autosave_problem = f"The results were not saved to {self._file}. {error}"
