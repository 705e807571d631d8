"""The entry points that all questions share. `worker/main.py` imports their handlers."""

from typing import Literal

from workbench.capture.workload import ProcessEnvironment, Script, Workload
from workbench.dry_run.record import DryRunPlan, DryRunRecord
from workbench.dry_run.timing.record import TimedRecord, TimingPlan
from workbench.protocol.entry_point import EntryPoint, Request
from workbench.protocol.hosts import Hosts
from workbench.protocol.job_costs import TimeJob
from workbench.protocol.messages import Traced, TurnReport
from workbench.sandbox.files import Files

# What a burst times: the real step, the input alone, the model on one batch in memory, or that with
# fused steps.
TimedPart = Literal["whole", "input", "held", "fused"]
# How much time a burst spends on resembling later epochs. "brief" is only enough to rank it, and
# "thorough" also finds an epoch's exact length.
Planning = Literal["brief", "usual", "thorough"]


class Burst(EntryPoint[Traced | TurnReport, Request | TimeJob]):
    """Apply the Config, trace the step, and take one timed turn for each resume."""

    part: TimedPart = "whole"
    fused: int = 1  # steps in a call, for the parts that leave out the launch of each step
    planning: Planning = "usual"
    hosts: Hosts | None = None  # of a real cluster
    times_first_epoch: bool = False  # also under brief planning


class SpareBurst(EntryPoint[Traced | TurnReport, Request | TimeJob]):
    """Restore the snapshot in advance and pause.

    When resumed with a Request, run that Request's Burst.
    """


class CaptureScript(EntryPoint[Workload]):
    """Run a script up to its `fit` or its loop, and write the snapshot."""

    needs_snapshot = False
    script: Script
    skip_earlier: bool = False

    def protect_files(self, files: Files) -> None:
        files.enter_for_script()


class DescribeScript(EntryPoint[Workload]):
    """Write a snapshot that has only the script's text, without running it."""

    needs_snapshot = False
    script: Script


class CaptureFunctions(EntryPoint[Workload]):
    """Call the user's `build_model` and `build_data` once, and complete the snapshot."""

    needs_snapshot = False
    environment: ProcessEnvironment

    def protect_files(self, files: Files) -> None:
        files.enter_for_script()


class DryRunScript(EntryPoint[DryRunRecord]):
    """Run the snapshot's script to its end, with `sources` replacing those files and cells."""

    needs_snapshot = False
    plan: DryRunPlan
    sources: dict[str, str]

    def protect_files(self, files: Files) -> None:
        files.enter_for_dry_run(self.plan.from_scratch)


class TimeScript(EntryPoint[TimedRecord]):
    """Time the script, with `sources` as in a dry run. Only the last reply has an ending."""

    needs_snapshot = False
    plan: TimingPlan
    sources: dict[str, str]

    def protect_files(self, files: Files) -> None:
        files.enter_for_dry_run(from_scratch=True)


class DryRunSnapshot(EntryPoint[DryRunRecord]):
    """Train the snapshot under the Config as a dry run would, where there is no text to run."""

    plan: DryRunPlan
    with_callbacks: bool = True

    def protect_files(self, files: Files) -> None:
        files.enter_for_dry_run(from_scratch=False)


class ListMissingNames(EntryPoint[list[str]]):
    """List the private names of TensorFlow and Keras that could not be imported."""


class ReadSlurmHosts(EntryPoint[Hosts]):
    """Find the addresses of the tasks of this Slurm job step."""

    variables: dict[str, str]
