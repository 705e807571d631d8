"""The entry points that all questions share. `worker/main.py` imports their handlers."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from workbench.capture.workload import ProcessEnvironment, Workload
from workbench.protocol.entry_point import EntryPoint, Request
from workbench.protocol.hosts import Hosts
from workbench.protocol.job_costs import TimeJob
from workbench.protocol.messages import Traced, TurnReport

# What a burst times: the real step, the input alone, the model on one batch in memory, or that with fused steps.
Part = Literal["whole", "input", "held", "fused"]
# How much time a burst spends on resembling later epochs. "brief" is only enough to rank it, and "thorough" also
# finds an epoch's exact length.
Planning = Literal["brief", "usual", "thorough"]


class Burst(EntryPoint[Traced | TurnReport, Request | TimeJob]):
    """Apply the Config, trace the step, and take one timed turn for each resume."""

    part: Part = "whole"
    fused: int = 1  # steps in a call, for the parts that leave out the launch of each step
    planning: Planning = "usual"
    hosts: Hosts | None = None  # of a real cluster


class SpareBurst(EntryPoint[Traced | TurnReport, Request | TimeJob]):
    """Restore the snapshot in advance and pause. When resumed with a Request, run that Request's Burst."""


class CaptureScript(EntryPoint[Workload]):
    """Run a script up to its `fit` or its loop, and write the snapshot."""

    needs_snapshot = False
    environment: ProcessEnvironment
    script: Path
    args: list[str]
    fit_index: int
    skip_earlier: bool = False


class CaptureFunctions(EntryPoint[Workload]):
    """Call the user's `build_model` and `build_data` once, and complete the snapshot."""

    needs_snapshot = False
    environment: ProcessEnvironment


class StoredState(NamedTuple):
    workload: Workload
    problems: list[str]  # with optimizers whose state did not fit


class StoreState(EntryPoint[StoredState]):
    """Put trained weights into the snapshot. Building the model in the kernel for that would take the GPU."""

    state: Any


class ListMissingNames(EntryPoint[list[str]]):
    """List the private names of TensorFlow and Keras that could not be imported."""


class ReadSlurmHosts(EntryPoint[Hosts]):
    """Find the addresses of the tasks of this Slurm job step."""

    variables: dict[str, str]
