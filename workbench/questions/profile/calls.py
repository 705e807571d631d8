"""What the kernel and the workers of `profile` say to each other."""

from pathlib import Path
from typing import TypedDict

from workbench.protocol.entry_point import EntryPoint
from workbench.questions.profile.record import Lane
from workbench.results.step_times import LayerTime, StageTime
from workbench.sandbox.files import Files

TRACES = "plugins/profile/*/*.xplane.pb"  # within a logdir


class ProfileFields(TypedDict, total=False):
    layers: list[LayerTime]
    stages: list[StageTime]
    loss: float | None
    optimizer: float | None
    unassigned: float | None
    steps: int
    step_seconds: float
    overhead: float
    timeline: dict[Lane, list[tuple[float, float]]]
    notes: list[str]


class ProfileSteps(EntryPoint[ProfileFields | None]):
    """Profile a few steps.

    It sends fields as it learns them, so that a later failure loses none, and then None.
    """

    logdir: Path | None  # without one, the trace is not kept and there is no timeline


class ServeTensorBoard(EntryPoint[str]):
    """Send TensorBoard's address, and serve until the kernel ends this worker."""

    logdir: Path

    def protect_files(self, files: Files) -> None:
        """Leave the real files in view: it runs no code of the user's, and shows later traces."""
