"""`ResultLog`: a Workbench's results, and the file that they are saved to by themselves."""

import os
import threading
from pathlib import Path

from workbench.config import Config
from workbench.errors import BadValueError
from workbench.questions.code.record import Code
from workbench.results.base import Result
from workbench.results.entries import not_among
from workbench.results.files import check_writable
from workbench.results.results_file import Results, load, save


class ResultLog:
    def __init__(self) -> None:
        self.autosave_problem = ""  # why the latest change was not saved
        self._results: list[Result] = []
        self._code: dict[Config, Code] = {}
        self._taken_up: set[str] = set()  # the snapshots of the results that came from a file
        self._given_up: list[Result] = []  # removed or replaced on purpose, so a file need not keep them
        self._file: Path | None = None
        self._lock = threading.RLock()

    @property
    def results(self) -> Results:
        with self._lock:
            return Results(list(self._results), list(self._code.values()))

    def is_taken_up(self, result: Result) -> bool:
        return result.snapshot.id in self._taken_up

    def add(self, result: Result) -> None:
        with self._lock:
            if isinstance(result, Code):
                self._given_up += filter(None, [self._code.pop(result.config, None)])
                self._code[result.config] = result
            else:
                self._results.append(result)
            self._autosave()

    def replace(self, old: Result, new: Result | None) -> None:
        with self._lock:
            self._results = list(filter(None, (new if kept is old else kept for kept in self._results)))
            self._given_up.append(old)
            self._autosave()

    def save(self, path: str | os.PathLike[str]) -> Path:
        with self._lock:
            return save(self.results, path, self._given_up)

    def start_autosave(self, path: str | os.PathLike[str]) -> list[Result]:
        """Take up the results in the file and return those. From now on, every change is saved to it."""
        file = check_writable(path).absolute()
        with self._lock:
            new = self._take_up(file)
            self._file = self.save(file)
        return new

    def _take_up(self, file: Path) -> list[Result]:
        held = load(file) if file.exists() and file.stat().st_size else Results([])
        new = not_among([*held.results, *held.code], [*self._results, *self._code.values(), *self._given_up])
        self._taken_up |= {entry.snapshot.id for entry in new}
        for entry in reversed(new):
            if not isinstance(entry, Code):
                self._results.insert(0, entry)
            elif entry.config in self._code:
                self._given_up.append(entry)
            else:
                self._code = {entry.config: entry} | self._code
        return new

    def _autosave(self) -> None:
        self.autosave_problem = ""
        if self._file:
            try:
                self._take_up(self._file)  # another Workbench may save to the same file
                self.save(self._file)
            except (OSError, BadValueError) as error:
                self.autosave_problem = f"The results were not saved to {self._file}. {error}"
