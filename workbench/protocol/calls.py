"""The entry points that all questions share. `worker/main.py` imports their handlers."""

from pathlib import Path
from typing import Literal

from workbench.capture.workload import ProcessEnvironment, Workload
from workbench.protocol.entry_point import EntryPoint, Request
from workbench.protocol.hosts import Hosts
from workbench.protocol.messages import Traced, TurnReport

# What a burst times: the real step; the input alone; the model on a held batch; the same with fused steps.
Part = Literal["whole", "input", "held", "fused"]


# How much a burst spends on standing for later epochs: the least that ranks it; the usual; or also an exact length.
Planning = Literal["brief", "usual", "thorough"]


class Burst(EntryPoint[Traced | TurnReport, Request]):
    """Apply the Config, trace the step, and take one timed turn for each resume."""

    part: Part = "whole"
    fused: int = 1  # steps in a call, for the parts that leave out the launch of each step
    planning: Planning = "usual"
    hosts: Hosts | None = None  # of a real cluster


class SpareBurst(EntryPoint[Traced | TurnReport, Request]):
    """Restore the snapshot ahead of need and pause. It becomes a Burst of the Request that resumes it."""


class CaptureScript(EntryPoint[Workload]):
    """Run a script up to its `fit`, and write the snapshot."""

    needs_snapshot = False
    environment: ProcessEnvironment
    script: Path
    args: list[str]
    fit_index: int


class CaptureFunctions(EntryPoint[Workload]):
    """Call the user's `build_model` and `build_data` once, and complete the snapshot."""

    needs_snapshot = False
    environment: ProcessEnvironment


class ReadSlurmHosts(EntryPoint[Hosts]):
    """The tasks of this Slurm job step."""

    variables: dict[str, str]
