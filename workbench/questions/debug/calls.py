"""What the kernel and the workers of `debug` say to each other."""

import math
from dataclasses import dataclass
from typing import Any

from workbench.capture.workload import Script, Workload
from workbench.protocol.entry_point import EntryPoint
from workbench.protocol.patch import Patch
from workbench.questions.debug.evidence import Expectation, TrainingScore
from workbench.questions.debug.record import Learning, MemoryTrend, Watched
from workbench.results.finding import Finding, FindingKind
from workbench.sandbox.files import Files


@dataclass(frozen=True)
class WatchResult:
    findings: list[Finding]
    watched: Watched
    batch: Any
    learning_rate: float | None
    step_seconds: float
    patch: Patch | None = None  # of the clipping that was tried


@dataclass(frozen=True)
class LeakReport:
    findings: list[Finding]
    trend: MemoryTrend | None
    notes: list[str]


@dataclass(frozen=True)
class CopyTrial:
    """A remedy that helped a copy of the model."""

    words: str  # to follow "with"
    expectation: Expectation
    outcome: TrainingScore

    @property
    def sentence(self) -> str:
        return self.expectation.sentence(self.words, self.outcome)


@dataclass(frozen=True)
class Proposal:
    """A finding with a remedy that has yet to be tried as the user would get it."""

    finding: Finding
    trial: CopyTrial | None = None
    patch: Patch | None = None  # for live objects, only one that `trial` has tried
    obstacle: str = ""  # why the remedy could not be written as a patch


@dataclass(frozen=True)
class LearningReport:
    proposals: list[Proposal]
    learning: Learning
    notes: list[str]
    unfinished: list[str]


@dataclass(frozen=True)
class Retried:
    problem: str = ""  # a clause
    outcome: TrainingScore | None = None


class ExamineLearning(EntryPoint[LearningReport]):
    """Look for what makes a training that runs learn the wrong thing.

    Without `seconds`, only for what needs none.
    """

    seconds: float = 0
    step_seconds: float = 0
    gradients: tuple[tuple[str, float], ...] = ()  # their size by layer
    has_diverged: bool = False


class CapturePatched(EntryPoint[Workload]):
    """Take a snapshot of the script, with `sources` in the place of the files and cells of those names."""

    needs_snapshot = False
    script: Script
    sources: dict[str, str]

    def protect_files(self, files: Files) -> None:
        files.enter_for_script()


class Retry(EntryPoint[Retried]):
    """On the snapshot of a patched script: look for the fault again, and train as the code as written was trained."""

    seconds: float  # that the first examination had
    kind: FindingKind
    name: str
    expectation: Expectation | None


class WatchTraining(EntryPoint[float | WatchResult]):
    """Train until the first fault.

    Meanwhile the worker sends the share of the budget that is spent.
    """

    budget: float
    most_steps: float = math.inf
    clip: float | None = None  # a global_clipnorm to try
    explains: bool = True  # whether to replay the faulty step to find its cause


class FindLeaks(EntryPoint[float | LeakReport]):
    """Look for a leak in real training, and then for the part that leaks.

    Progress is sent as a share.
    """

    callbacks: bool
    room: int  # the bytes by which memory may grow during the search
