"""`RunContext`: one run of a question.

It owns the workers, reports progress, and keeps what was measured.
"""

import contextlib
import dataclasses
import datetime
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from workbench.config import Config
from workbench.measure.candidate import Candidate
from workbench.measure.client import RunFailed, WorkerClient, start_worker
from workbench.measure.crowding import IN_ALTERNATE_BURSTS
from workbench.measure.options import OnProgress, Progress, RunOptions
from workbench.measure.scheduler import BusyMachine, TurnScheduler
from workbench.protocol.calls import Burst
from workbench.protocol.entry_point import EntryPoint
from workbench.protocol.job import Command, Reply
from workbench.protocol.messages import Failure
from workbench.results.trial import Status, Trial
from workbench.runner import quiet
from workbench.runner.process import Cancelled, Limits

T = TypeVar("T")


class RunContext:
    def __init__(self, options: RunOptions, on_progress: OnProgress) -> None:
        self.options, self.workload = options, options.workload
        self.failure: Failure | None = None  # why it ended early
        self.notes = [*options.workload.remarks, *options.notes]
        self.warnings = list(options.warnings)
        self.done = 0.0
        self.scheduler = TurnScheduler(options, self.report_progress)
        self._on_progress = on_progress
        self._candidates: list[Candidate] = []
        self._clients: list[WorkerClient[Any, Any]] = []
        self._started, self._began = datetime.datetime.now(datetime.UTC), time.monotonic()

    @property
    def status(self) -> Status:
        return self.failure.status if self.failure else "ok"

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def report_progress(self, activity: str, done: float | None = None) -> None:
        self.done = self.done if done is None else done
        self._on_progress(Progress(activity, self.done))

    def within(self, activity: str, until: float) -> OnProgress:
        """The progress callback for a nested question, which moves this run's progress up to `until`."""
        start = self.done
        return lambda progress: self.report_progress(
            activity, start + (until - start) * progress.done
        )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A failure, a cancel or an interrupt ends the block and becomes the status.

        While it still waits for another measurement there is no result, so a cancel or an interrupt
        is raised.
        """
        cancel = self.options.limits.cancel
        with quiet.sole_measurement(cancel, lambda: self.report_progress(quiet.WAITING)):
            try:
                try:
                    yield
                finally:
                    self.end_workers()
                    self.warnings += self.scheduler.disturbances() if self._candidates else []
            except RunFailed as failed:
                self.failure = failed.failure
            except (Cancelled, KeyboardInterrupt):
                cancel.set()  # if this question is nested in another, that one must end too
                self.failure = Failure(
                    "cancelled", "Stopped before it finished. What was measured is kept."
                )

    def end_workers(self) -> None:
        for client in self._clients:
            client.close()
        for candidate in reversed(self._candidates):
            candidate.stop(keep_warm=True)

    def stop_if_cancelled(self) -> None:
        if self.options.limits.cancel.is_set():
            raise Cancelled

    def candidate(
        self, config: Config, limits: Limits | None = None, burst: Burst | None = None
    ) -> Candidate:
        self._candidates.append(
            Candidate(self.workload.folder, config, limits or self.options.limits, burst)
        )
        # It has no interim tests, so its one test gets the whole 5% chance of error.
        self._candidates[-1].alpha = 0.05
        return self._candidates[-1]

    def trial(self, candidate: Candidate, is_baseline: bool = False) -> Trial:
        candidate.done = candidate.done or len(candidate.turns) >= 2
        return candidate.trial(self.workload.snapshot, is_baseline)

    def start(
        self, call: EntryPoint[Reply, Command], config: Config | None = None
    ) -> WorkerClient[Reply, Command]:
        """Start a worker, by default under the examined Config.

        It ends with this run at the latest.
        """
        client = start_worker(
            call, self.workload.folder, config or self.options.config, self.options.limits
        )
        self._clients.append(client)
        self.options.crowding.watch([client])
        return client

    def ask(self, call: EntryPoint[Reply, Any], config: Config | None = None) -> Reply:
        """Start a worker, and end it after its first reply."""

        def attempt() -> Reply:
            with contextlib.closing(self.start(call, config)) as client:
                return client.receive()

        return self.with_room(attempt)

    def with_room(self, attempt: Callable[[], T]) -> T:
        """For work in workers that are no candidates.

        `attempt` is called again if other workers crowded it out.
        """
        # Do not wait for the failure: short of memory, cuDNN just gets slower.
        if self.workload.machine.gpus:
            self.options.crowding.make_room()
        return self.options.crowding.retrying(attempt)

    def groups(self, items: Sequence[T]) -> list[Sequence[T]]:
        """The items whose workers may be alive together: all of them, or one at a time."""
        if not self.options.crowding.one_at_a_time or len(items) < 2:
            return [items]
        self.warnings.append(IN_ALTERNATE_BURSTS)
        return [[item] for item in items]

    def starting_seconds(self, candidates: Sequence[Candidate], margin: float = 1) -> float:
        """About how long it takes to start new workers for these candidates."""
        each = [1 + margin * (candidate.readback.startup or 0) for candidate in candidates]
        return sum(each) if self.options.crowding.one_at_a_time else max(each)

    def changed(self, **fields: Any) -> RunOptions:
        return dataclasses.replace(self.options, **fields)

    def answer(self) -> dict[str, Any]:
        """The fields that every Answer has."""
        latest = {
            BusyMachine if isinstance(warning, BusyMachine) else warning: warning
            for warning in self.warnings
        }
        return {
            "config": self.options.config,
            "snapshot": self.workload.snapshot,
            "machine": self.workload.machine,
            "started": self._started.isoformat(timespec="seconds"),
            "seconds": self.seconds,
            **(self.failure.fields() if self.failure else {}),
            "notes": list(dict.fromkeys(self.notes)),
            "warnings": list(map(str, latest.values())),
        }


def require(candidate: Candidate) -> None:
    """End the question if this candidate failed."""
    if candidate.failure:
        raise RunFailed(candidate.failure)
