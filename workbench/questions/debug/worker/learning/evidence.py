"""What the rules in `rules/learning/` look at, and the `Experiment` that they propose."""

from dataclasses import dataclass
from typing import Any

from workbench.capture.origins import Origins, line_of
from workbench.capture.stages import Stage
from workbench.protocol.remedies import Remedy
from workbench.protocol.rules import Evidence, Where
from workbench.questions.debug.scores import Criterion
from workbench.questions.debug.worker.edits import Edit
from workbench.questions.debug.worker.learning.data import DataSample
from workbench.questions.debug.worker.learning.trace import StepTrace
from workbench.questions.debug.worker.learning.training import (
    CopyTrainer,
    Intervention,
    TrainingRun,
)
from workbench.worker.setup import Setup


@dataclass(frozen=True)
class Experiment(Remedy):
    """A remedy that must help a copy of the model, or else its hypothesis is dropped."""

    change: Intervention | None = None  # the remedy as a change to a copy
    edit: Edit | None = None  # the same as a change to the user's source
    criterion: Criterion = "score"
    is_certain: bool = False  # the hypothesis stands even where no copy can be trained
    output: int | None = None  # the index of the output that must improve; by default any may
    control: Intervention | None = None  # what makes a copy behave as the user's model does
    finished_run: TrainingRun | None = None  # if the rule has trained with `change` already
    spoils_validation: bool = False  # with this fault, the validation data can judge no other


class NotExamined(Exception):
    """A rule raises this if it cannot tell. Its text is the reason, to follow "since"."""

    def __init__(self, reason: str, needs_more_time: bool = False) -> None:
        super().__init__(reason)
        self.needs_more_time = needs_more_time


@dataclass(frozen=True)
class LearningEvidence(Evidence):
    """The base of the classes below, which are in the order in which their rules run."""

    folder = "learning"

    setup: Setup
    trace: StepTrace
    training: DataSample

    @property
    def origins(self) -> Origins:
        return self.setup.workload.origins


@dataclass(frozen=True)
class ValidationSplit(LearningEvidence):
    """For rules that compare the validation data with the training data."""

    validation: DataSample
    reading_seconds: float  # that a rule may spend on reading more

    @property
    def where(self) -> Where:
        """The last stage that selects or prepares the validation data, or else the call of fit."""
        x = (self.setup.own_validation or {}).get("x")
        chain = x.chain() if isinstance(x, Stage) else []
        sites = [stage.site for stage in reversed(chain) if stage.kind in {"take", "skip", "map"}]
        return line_of(*sites, self.origins.fit)


class ModelGraph(LearningEvidence):
    """For rules that need only the traced step. They also run in the panel's first look."""


@dataclass(frozen=True)
class TrainingInputs(LearningEvidence):
    """For rules whose hypotheses only a training can confirm. They also run after a divergence."""

    batches: list[Any]  # that the copies train on


@dataclass(frozen=True)
class TrainedCopy(LearningEvidence):
    """For rules that look at how the model trains as written."""

    trainer: CopyTrainer
    gradients: dict[str, float]  # the norm at the start by layer, from the input to the output
    job_steps: int | None  # of the user's whole training, if that is known
    has_validation: bool
