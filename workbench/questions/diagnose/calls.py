"""What the kernel and the workers of `diagnose` say to each other."""

from dataclasses import dataclass
from typing import NamedTuple

from workbench.protocol.entry_point import EntryPoint
from workbench.results.context import Located
from workbench.results.finding import Finding
from workbench.results.step_times import LayerTime, Split, StageTime


@dataclass(frozen=True)
class StageCost:
    stage: StageTime
    python: bool
    busy: float  # CPU seconds for each second that it ran; far below 1 if it waits
    calls: float = 1  # elements that it gives for a step
    # In Python, and it or a stage before it gives other values in each epoch.
    is_random: bool = False
    python_name: str = ""  # of the Python function that a map calls
    # A map's speed-up when moved after `batch`, if its results stay the same.
    batched_gain: float | None = None


class Inspection(NamedTuple):
    model: LayerTime  # without times: its name, and where it was compiled
    costs: list[StageCost]
    faults: list[Finding]
    waste: list[Finding]  # settings of the model that cost time
    validation: Located  # where its batches are made, or else the call of fit


class InspectData(EntryPoint[Inspection]):
    """Examine the data without training: what its stages cost, and what is wrong with it."""

    split: Split
    xla: bool
