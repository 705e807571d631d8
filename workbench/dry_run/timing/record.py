"""What a timed run is asked to do, and what it leaves. The kernel reads these."""

from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.capture.origins import Line
from workbench.dry_run.record import Ending
from workbench.results.script_time import PartKind


@dataclass(frozen=True)
class TimingPlan:
    """Both times are in seconds beyond the script's own preparation."""

    aim: float  # trainings are cut so that the run takes no longer, if they can be
    limit: float  # the run ends then, wherever it is
    keeps_scores: bool = False


class Place(NamedTuple):
    kind: PartKind
    line: Line
    method: str = ""  # of Keras, if the line calls one


@dataclass
class Amounts:
    """What one place would cost in a whole run."""

    seconds: float = 0.0
    scaled: float = 0.0  # those of the seconds that were computed, and not run
    # The seconds by which it may be shorter or longer, since something can stop it early.
    less: float = 0.0
    more: float = 0.0
    epochs: float = 0.0  # that are counted for a `fit` which can stop early
    in_epochs: float = 0.0  # those of the seconds that grow with such epochs
    calls: float = 0.0  # of the method, or rounds of the loop
    steps: float = 0.0  # the batches of all its calls
    traces: float = 0.0  # the calls that had to trace their step
    tracing: float = 0.0  # the seconds from those calls to their first step's end
    models: float = 0.0  # that were first used here


@dataclass
class TimedRecord:
    amounts: dict[Place, Amounts] = field(default_factory=dict)  # in the order of first use
    # For a line of Python: the seconds in each library function that it calls.
    called: dict[Place, dict[str, float]] = field(default_factory=dict)
    # For a call: the process's bytes each time that it got a new model.
    memory: dict[Place, list[int]] = field(default_factory=dict)
    cut_epochs: set[Place] = field(default_factory=set)  # the fits whose epochs did not run whole
    left_out: dict[str, str] = field(default_factory=dict)  # what the amounts lack -> why
    notes: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)  # the user's files and cells that ran
    # If the plan keeps scores: those of the last `fit` and `evaluate`, and the last printed line.
    scores: dict[str, float] = field(default_factory=dict)
    printed: str = ""
    spent: float = 0.0  # of the plan's seconds
    ending: Ending | None = None  # None while the script still runs
