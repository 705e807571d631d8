"""What the rules in `rules/timing/` look at, in the kernel."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from workbench.config import Config
from workbench.measure.options import WorkloadInfo
from workbench.protocol.remedies import TimedKnobs
from workbench.protocol.rules import Evidence
from workbench.questions.diagnose.calls import StageCost
from workbench.questions.profile.record import Profile
from workbench.results.context import Located
from workbench.results.finding_kinds import Severity
from workbench.results.job_time import JobTime
from workbench.results.step_times import LayerTime, Split, StageTime
from workbench.results.trial import Trial

# Shares of a step, or of the job without its start-up.
SEVERE = 0.5
_COSTLY_STAGE = 0.25
_COSTLY_PART = 0.3

# The two kinds of stage in a flow of `ImageDataGenerator`.
_OF_A_FLOW = {
    "decoding": "decoding and resizing of image files",
    "augmentation": "augmenting and batching of images",
}


@dataclass(frozen=True)
class StepTimings(Evidence):
    """The parts of a training step."""

    folder = "timing"

    split: Split
    costs: list[StageCost]
    model: LayerTime  # without times: its name, and where it was compiled
    workload: WorkloadInfo
    effective: Config
    profile: Profile | None = None  # only of a step that is compute-bound
    trials: Collection[Trial] = ()  # of the fixes, once they are timed
    is_outweighed: bool = False  # something beyond the step must be fixed first


@dataclass(frozen=True)
class JobTimings(Evidence):
    """The parts of a whole `fit`."""

    folder = "timing"

    job: JobTime
    effective: Config
    validation: Located  # where its batches are made, or else the call of fit

    def severity(self, seconds: float) -> Severity | None:
        """Return how bad a part of this length is, or None if it is too short to report."""
        share = seconds / (self.job.total - self.job.startup)
        if share < _COSTLY_PART:
            return None
        return "warning" if share >= SEVERE else "info"

    def share(self, seconds: float) -> str:
        """Return the seconds as in "40% of the job"."""
        whole = "the job" if self.job.epochs else "an epoch"
        return f"{seconds / self.job.total:.0%} of {whole}"


@dataclass(frozen=True)
class CostlyStage(Evidence):
    """A stage of the input that takes a quarter of a step or more."""

    folder = "timing"

    cost: StageCost
    cores: int
    severity: Severity

    @property
    def takes(self) -> str:
        """The start of a sentence that names the stage and its time."""
        stage = phrase_for(self.cost.stage).removeprefix("the ")
        return f"The {stage} takes {self.cost.seconds * 1000:.3g} ms for each batch"


def costly_stages(split: Split, costs: list[StageCost], cores: int) -> list[CostlyStage]:
    """Return the stages to report, as warnings only if half of the step waits for the input."""
    is_severe = split.input >= SEVERE * split.step and not split.doubt
    return [
        CostlyStage(cost, cores, "warning" if is_severe else "info")
        for cost in costs
        if cost.seconds >= _COSTLY_STAGE * split.step
    ]


def phrase_for(part: StageTime | LayerTime) -> str:
    """Return a phrase such as "the map `load` (train.py:19)"."""
    kind = part.kind if isinstance(part, StageTime) else "layer"
    words = f"the {kind}" if kind == part.name else f"the {kind} `{part.name}`"
    if kind in _OF_A_FLOW:
        words = f"the {_OF_A_FLOW[kind]} in `{part.name}`"
    return f"{words} ({part.place})" if part.place else words


def faster_input(cost: StageCost, cores: int, may_prefetch: bool = False) -> TimedKnobs:
    """Return the knobs that may make this stage faster."""
    alternatives: list[dict[str, Any]]
    cached = [] if cost.is_random else [{"cache": True}]
    if cost.stage.kind == "decoding":  # Pillow releases the GIL, so threads can help
        return TimedKnobs([{"cache": True}, {"parallel_map": "auto"}], explains=("cache",))
    if cost.stage.kind not in {"map", "PyDataset", "augmentation"}:
        alternatives = [{"cache": True}]
    elif cost.waits:
        # Calls that wait overlap well beyond the number of cores. That also shortens the epoch
        # which fills a cache.
        overlapping = {"parallel_map": max(8, 2 * cores)}
        alternatives = [overlapping, overlapping | {"cache": True}]
    elif cost.python and cores > 1:
        return TimedKnobs([{"processes": cores}, *cached], explains=("processes",))
    else:
        alternatives = [{"parallel_map": "auto"}, *cached]
    if may_prefetch:
        alternatives.append({"prefetch": "auto"})
    return TimedKnobs(alternatives)
