"""`RunContext`: one run of a question.

It owns the workers, reports progress, and keeps what was measured.
"""

import contextlib
import dataclasses
import datetime
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from workbench.capture.workload import Workload
from workbench.config import Config
from workbench.measure.candidate import Candidate
from workbench.measure.client import RunFailed, WorkerClient, raise_if_cancelled, start_worker
from workbench.measure.crowding import IN_ALTERNATE_BURSTS
from workbench.measure.options import OnProgress, Progress, RunOptions, WorkloadInfo
from workbench.measure.scheduler import BusyMachine, TurnScheduler
from workbench.protocol.calls import Burst
from workbench.protocol.entry_point import EntryPoint
from workbench.protocol.job import Command, Reply
from workbench.protocol.messages import Failure, StillRunning
from workbench.results.trial import Status, Trial
from workbench.runner import quiet
from workbench.runner.process import Cancelled, Limits

T = TypeVar("T")


class RunContext:
    def __init__(self, options: RunOptions, on_progress: OnProgress) -> None:
        self.options = options
        self.workload = options.workload
        self._asked_of = options.workload.snapshot
        self.failure: Failure | None = None  # why it ended early
        self.notes = [*options.workload.remarks, *options.notes]
        self.warnings = list(options.warnings)
        self.done = 0.0
        self.scheduler = TurnScheduler(options, self.report_progress)
        self._on_progress = on_progress
        self._candidates: list[Candidate] = []
        self._clients: list[WorkerClient[Any, Any]] = []
        self._started = datetime.datetime.now(datetime.UTC)
        self._began = time.monotonic()

    @property
    def status(self) -> Status:
        return self.failure.status if self.failure else "ok"

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def limits_for_script(self) -> Limits:
        """Those for a run of the user's script, of which `max_memory` asks nothing."""
        return dataclasses.replace(self.options.limits, max_memory=None)

    def report_progress(self, activity: str, done: float | None = None) -> None:
        if done is not None:
            self.done = done
        self._on_progress(Progress(activity, self.done))

    def within(self, activity: str, until: float) -> OnProgress:
        """Return a nested question's progress callback, which moves this run's up to `until`."""
        start = self.done
        return lambda progress: self.report_progress(
            activity, start + (until - start) * progress.done
        )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Run a block in which a failure, a cancel or an interrupt becomes the run's status.

        While it still waits for another measurement there is no result, so a cancel or an interrupt
        is raised.
        """
        with measuring_alone(self.options, self._on_progress):
            try:
                try:
                    yield
                finally:
                    self.end_workers()
                    if self._candidates:
                        self.warnings += self.scheduler.disturbances()
            except RunFailed as failed:
                self.failure = failed.failure
            except (Cancelled, KeyboardInterrupt):
                # If this question is nested in another, that one must end too.
                self.options.limits.cancel.set()
                self.failure = Failure(
                    "cancelled", "Stopped before it finished. What was measured is kept."
                )

    def end_workers(self) -> None:
        for client in self._clients:
            client.close()
        for candidate in reversed(self._candidates):
            candidate.stop(keep_warm=True)

    def stop_if_cancelled(self) -> None:
        raise_if_cancelled(self.options.limits)

    def candidate(
        self, config: Config, limits: Limits | None = None, burst: Burst | None = None
    ) -> Candidate:
        candidate = Candidate(self.workload.folder, config, limits or self.options.limits, burst)
        # It has no interim tests, so its one test gets the whole 5% chance of error.
        candidate.alpha = 0.05
        self._candidates.append(candidate)
        return candidate

    def trial(self, candidate: Candidate, is_baseline: bool = False) -> Trial:
        candidate.done |= len(candidate.turns) >= 2
        return candidate.trial(self.workload.snapshot, is_baseline)

    def start(
        self,
        call: EntryPoint[Reply, Command],
        config: Config | None = None,
        limits: Limits | None = None,
    ) -> WorkerClient[Reply, Command]:
        """Start a worker, by default under the examined Config.

        It ends with this run at the latest.
        """
        client = start_worker(
            call, self.workload.folder, config or self.options.config, limits or self.options.limits
        )
        self._clients.append(client)
        self.options.crowding.clients.append(client)
        return client

    def ask(self, call: EntryPoint[Reply, Any], config: Config | None = None) -> Reply:
        """Start a worker, and end it after its first reply."""

        def attempt() -> Reply:
            with contextlib.closing(self.start(call, config)) as client:
                return client.receive()

        return self.with_room(attempt)

    def capture(self, call: EntryPoint[Workload], folder: Path) -> Workload:
        """Have a worker write another snapshot of the script into the folder."""

        def attempt() -> Workload:
            client = start_worker(call, folder, Config(), self.limits_for_script)
            with contextlib.closing(client):
                while isinstance(reply := client.receive(), StillRunning):
                    self.stop_if_cancelled()
                return reply

        return self.with_room(attempt)

    def turn_to(self, workload: WorkloadInfo) -> None:
        """Go on with another training of the same script. Call this before any burst."""
        self.notes = [note for note in self.notes if note not in self.workload.remarks]
        self.notes += workload.remarks
        self.options = self.changed(workload=workload)
        self.workload = workload
        self.scheduler = TurnScheduler(self.options, self.report_progress)

    def with_room(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, and call it again alone if other workers crowded it out.

        This is for work in workers that are no candidates.
        """
        # Do not wait for the failure: short of memory, cuDNN just gets slower.
        if self.workload.machine.gpus:
            self.options.crowding.make_room()
        return self.options.crowding.retrying(attempt)

    def groups(self, items: Sequence[T]) -> list[Sequence[T]]:
        """Group the items whose workers may be alive together: all of them, or one at a time."""
        if not self.options.crowding.one_at_a_time or len(items) < 2:
            return [items]
        self.warnings.append(IN_ALTERNATE_BURSTS)
        return [[item] for item in items]

    def starting_seconds(self, candidates: Sequence[Candidate], margin: float = 1) -> float:
        """Estimate how long it takes to start new workers for these candidates."""
        each = [1 + margin * (candidate.readback.startup or 0) for candidate in candidates]
        return sum(each) if self.options.crowding.one_at_a_time else max(each)

    def changed(self, **fields: Any) -> RunOptions:
        return dataclasses.replace(self.options, **fields)

    def answer(self) -> dict[str, Any]:
        """Return the fields that every Answer has."""
        # Each warning is given once. Those of a busy machine count as one, whatever their figures.
        latest = {
            BusyMachine if isinstance(warning, BusyMachine) else warning: warning
            for warning in self.warnings
        }
        return {
            "config": self.options.config,
            "snapshot": self._asked_of,
            "machine": self.workload.machine,
            "started": self._started.isoformat(timespec="seconds"),
            "seconds": self.seconds,
            **(self.failure.fields() if self.failure else {}),
            "notes": list(dict.fromkeys(self.notes)),
            "warnings": list(map(str, latest.values())),
        }


def measuring_alone(
    options: RunOptions, on_progress: OnProgress
) -> contextlib.AbstractContextManager[None]:
    """Wait until nothing else in this kernel measures, and keep it so within the block."""
    return quiet.sole_measurement(
        options.limits.cancel, lambda: on_progress(Progress(quiet.WAITING, 0))
    )


def require(candidate: Candidate) -> None:
    """End the question if this candidate failed."""
    if candidate.failure:
        raise RunFailed(candidate.failure)
