"""`SideBySide`: the speed-ups that several machines measured, each over its own baseline."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from workbench.config import Config
from workbench.errors import BadTypeError, BadValueError
from workbench.questions.compare.record import Comparison
from workbench.questions.diagnose.record import Diagnosis
from workbench.questions.tune.record import Tuning
from workbench.results.base import Displayable, Result
from workbench.results.context import Machine
from workbench.results.registry import find_view
from workbench.results.results_file import Results, load
from workbench.results.trial import Trial

Source = str | os.PathLike[str] | Results
Sources = tuple[Source | Mapping[str, Source], ...]
S = TypeVar("S")


@dataclass(frozen=True)
class Recording:
    """What one machine measured."""

    name: str
    machine: Machine
    results: list[Result]

    @property
    def speedups(self) -> list[tuple[Trial, Trial]]:
        """Each trial against the code as written, with its baseline."""
        return [pair for result in self.results for pair in _against_written(result)]


@dataclass(frozen=True)
class SideBySide(Displayable):
    """The speed-ups of several machines, each over its own baseline. `wb.side_by_side` makes it.

    Attributes:
        recordings: One entry for each machine, with its `name`, its hardware in `machine`, and its
            `results`.

    Example:
        ```python
        machines = wb.side_by_side("laptop.json", "server.json")
        print([recording.name for recording in machines.recordings])
        ```
    """

    recordings: list[Recording]

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write the machines' speed-ups as a report.

        Args:
            path: The file to write. Its ending chooses the format: ".html" is one file that needs
                no network, ".md" is Markdown with its plots in a folder beside it, and ".csv" holds
                the numbers.

        Returns:
            The `Path` of the file.

        Raises:
            ValueError: For an ending that cannot be written, such as ".pdf".
            OSError: If the file cannot be written.

        Example:
            ```python
            wb.side_by_side("laptop.json", "server.json").report("machines.html")
            ```
        """
        return find_view(self).write_report(self, path)


def side_by_side(*sources: Source | Mapping[str, Source]) -> SideBySide:
    """Compare the speed-ups that several machines measured. It needs no TensorFlow.

    Args:
        *sources: Paths of results files, `Results` from `wb.load`, or a dict from a machine's name
            to either. Without a dict, a machine is named after its file, or after its folder where
            files share a name.

    Returns:
        A `SideBySide`.

    Raises:
        ValueError: If no source is given, or one is damaged or holds no speed-up over the code as
            written.

    Example:
        ```python
        print(wb.side_by_side({"laptop": "laptop.json", "server": "server.json"}))
        ```
    """
    recordings = read_recordings(sources)
    for recording in recordings:
        if not recording.speedups:
            raise BadValueError(
                f"{recording.name} holds no speed-up over the code as written. Leave it out, or"
                " save a comparison."
            )
    return SideBySide(recordings)


def read_recordings(sources: Sources) -> list[Recording]:
    if not sources or {} in sources:
        raise BadValueError('Name at least one results file, such as "runs.json".')
    recordings: dict[str, Recording] = {}
    for name, source in _named(sources):
        results = (source if isinstance(source, Results) else load(source)).results
        if not results:
            raise BadValueError(f"{name} holds no results. Measure something before you save.")
        for machine in {repr(result.machine): result.machine for result in results}.values():
            unused = name
            number = 1
            while unused in recordings:
                number += 1
                unused = f"{name} ({number})"
            own = [result for result in results if result.machine == machine]
            recordings[unused] = Recording(unused, machine, own)
    return list(recordings.values())


def _named(sources: Sources) -> Iterator[tuple[str, Source]]:
    stems = [Path(source).stem for source in sources if isinstance(source, str | os.PathLike)]
    for number, source in enumerate(sources, start=1):
        if isinstance(source, Mapping):
            yield from ((str(name), _checked(each)) for name, each in source.items())
        elif isinstance(source, Results):
            yield f"machine {number}", source
        else:
            path = Path(_checked(source)).expanduser().absolute()
            # Students may hand in files of the same name, each in its own folder.
            yield path.stem if stems.count(path.stem) == 1 else path.parent.name, source


def _checked(source: S) -> S:
    if not isinstance(source, str | os.PathLike | Results):
        raise BadTypeError(
            "Expected the path of a results file, or what wb.load returns, but got a"
            f" {type(source).__name__}. Save the results first, and give each file as an"
            " argument of its own."
        )
    return source


def _against_written(result: Result) -> list[tuple[Trial, Trial]]:
    if not isinstance(result, Comparison | Diagnosis | Tuning) or not result.baseline:
        return []
    baseline = result.baseline
    if isinstance(result, Tuning):  # the search's own trials are rough
        return [(result.best, baseline)] if result.best and result.best.verdict == "faster" else []
    return [(trial, baseline) for trial in result.trials if baseline.config == Config()]
