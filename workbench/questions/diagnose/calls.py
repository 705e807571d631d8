"""What the kernel and the workers of `diagnose` say to each other."""

from dataclasses import dataclass, field

from workbench.protocol.entry_point import EntryPoint
from workbench.protocol.rules import Hypothesis
from workbench.results.context import Located
from workbench.results.step_times import LayerTime, Split, StageTime

_WAITS = 0.35  # CPU seconds for each second, below which a stage mostly waits


@dataclass(frozen=True)
class StageCost:
    stage: StageTime
    python: bool
    busy: float  # CPU seconds for each second that it ran
    calls: float = 1  # elements that it gives for a step
    # It runs in Python, and it or a stage before it gives other values in each epoch.
    is_random: bool = False
    python_name: str = ""  # of the Python function that a map calls
    # A map's speed-up when moved after `batch`, if its results stay the same.
    batched_gain: float | None = None

    @property
    def seconds(self) -> float:
        return self.stage.seconds or 0

    @property
    def waits(self) -> bool:
        return self.busy < _WAITS

    @property
    def is_by_row(self) -> bool:
        return self.calls > 1.5


@dataclass(frozen=True)
class Inspection:
    model: LayerTime  # without times: its name, and where it was compiled
    costs: list[StageCost] = field(default_factory=list)
    of_data: list[Hypothesis] = field(default_factory=list)
    of_model: list[Hypothesis] = field(default_factory=list)
    # Where the validation's batches are made, or else the call of fit.
    validation: Located = field(default_factory=Located)


class InspectData(EntryPoint[Inspection]):
    """Without training, time the data's stages, and run the rules about the model and the data."""

    split: Split
    xla: bool
