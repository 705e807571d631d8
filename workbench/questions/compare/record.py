"""`Comparison`: what `compare` and `sweep` return."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.results.base import UNSAVED, Result
from workbench.results.context import Machine, Snapshot
from workbench.results.trial import Trial


@dataclass(frozen=True, kw_only=True)
class Comparison(Result):
    """What `Workbench.compare` and `Workbench.sweep` return: each setting against a baseline.

    Attributes:
        baseline: The `Trial` of the code as written, or of the older code if `against` was given.
        trials: A `Trial` for each setting, in the order given, with its `status`, `speedup` and
            `verdict`.
        is_of_versions: Whether the baseline is another version of the code.
        snapshot: The id, name and number of parameters of the baseline's model, and when its
            snapshot was taken.
        machine: The hardware and the library versions that it ran on.
        started: When it started, in ISO 8601 and UTC.
        seconds: How long it took, in seconds.
        warnings: What may have disturbed the measurement, such as other programs.
        swept: The names of the knobs that a sweep varied. Empty for `compare`.
        worked_for_chief: Whether this process was a task of a real cluster other than the chief,
            which has the results. It is never saved.
        kind: "comparison", its name in a results file.

    Example:
        ```python
        comparison = bench.compare(wb.Config(batch_size=64), effort=0.5)
        print(comparison.trials[0].speedup, comparison.trials[0].verdict)
        ```
    """

    kind: Literal["comparison"] = field(default="comparison", repr=False)
    baseline: Trial
    trials: list[Trial]
    machine: Machine
    started: str
    seconds: float
    warnings: list[str] = field(default_factory=list)
    swept: list[str] = field(default_factory=list)
    worked_for_chief: bool = field(default=False, repr=False, compare=False, metadata=UNSAVED)

    @property
    def is_of_versions(self) -> bool:
        """Whether the baseline is another version of the code."""
        return any(trial.snapshot.id != self.baseline.snapshot.id for trial in self.trials)

    @property
    def snapshot(self) -> Snapshot:
        return self.baseline.snapshot
