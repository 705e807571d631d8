"""The panel's measurements, in a thread of their own so that the kernel stays free."""

import dataclasses
import threading
import weakref
from collections.abc import Callable
from typing import Any

from workbench.config import Config
from workbench.errors import BadValueError, details_of, is_expected, message_for
from workbench.measure.arguments import read_options
from workbench.measure.context import RunContext
from workbench.measure.options import OnProgress, Progress, RunOptions, Task
from workbench.measure.spare import prepare_spare
from workbench.measure.statistics import interim_tests
from workbench.questions.compare.record import Comparison
from workbench.questions.compare.run import compare
from workbench.questions.debug.run import first_look
from workbench.questions.fit.record import Training
from workbench.results.answer import Answer
from workbench.results.base import Result
from workbench.results.context import Machine, Snapshot
from workbench.results.entries import records_in
from workbench.results.first_look import FirstLook
from workbench.runner import quiet
from workbench.runner.process import Cancelled
from workbench.session import Session

DEBOUNCE_SECONDS = 0.1
_IDLE_SECONDS = 600
# Of every panel's requests.
_names: weakref.WeakKeyDictionary[threading.Event, str] = weakref.WeakKeyDictionary()


def awaited() -> str:
    """The measurement that runs now, as a panel that waits for it calls it."""
    name = _names.get(cancel) if (cancel := quiet.current()) else None
    return f"{name} in another panel" if name else "another measurement in this kernel"


def _is_empty(result: Result) -> bool:
    """Whether a question was stopped before it had anything to show.

    Training may have changed weights by then.
    """
    if (
        not isinstance(result, Answer)
        or result.status != "cancelled"
        or isinstance(result, Training)
    ):
        return False
    parts = [
        part
        for part in records_in(result)
        if not isinstance(part, Answer | Config | Snapshot | Machine)
    ]
    return all(
        getattr(part, "status", "ok") == "cancelled" and not getattr(part, "turns", 0)
        for part in parts
    )


def _look(options: RunOptions, on_progress: OnProgress) -> FirstLook | None:
    """Return what the first look found, or how it failed. None if it was stopped."""
    context = RunContext(dataclasses.replace(options, warnings=[]), on_progress)
    try:
        findings = first_look(options, on_progress)
    except Cancelled:
        return None
    except Exception as error:  # noqa: BLE001 - the panel and reports show it
        failure: dict[str, Any] = {"message": message_for(error), "details": details_of(error)}
        return FirstLook(
            **context.answer() | failure, status="failed", is_internal_error=not is_expected(error)
        )
    return None if findings is None else FirstLook(**context.answer(), findings=findings)


@dataclasses.dataclass
class _Request:
    task: Task[Any]
    name: str
    delay: float
    superseded: bool = False

    @property
    def cancel(self) -> threading.Event:
        return self.task.options.limits.cancel


class Runs:
    """Runs the latest request.

    A newer one cancels the older. What was stopped with nothing to show is dropped.
    """

    def __init__(
        self,
        session: Session,
        on_progress: Callable[[Progress], None],
        on_idle: Callable[[Exception | None], None],
    ) -> None:
        self._looked_at = ""  # the snapshot whose faults are known
        self._preparing = threading.Event()  # cancels that look
        self._session, self._on_progress, self._on_idle = session, on_progress, on_idle
        self._latest: _Request | None = None
        self._serving = self._has_thread = self._is_to_prepare = False
        self._changed = threading.Condition()

    @property
    def busy(self) -> bool:
        return self._latest is not None

    @property
    def answering(self) -> str:
        """The name of the current request, if only Stop may end it: any but a plain comparison."""
        latest = self._latest
        is_long = latest and (latest.task.work is not compare or latest.task.options.swept)
        return latest.name if latest and is_long and not latest.cancel.is_set() else ""

    def request(self, task: Task[Any], name: str, debounced: bool) -> None:
        _names[task.options.limits.cancel] = name
        with self._changed:
            # A change during a run waits briefly, in case more follow. A first change starts at
            # once.
            delay = DEBOUNCE_SECONDS if debounced and self._latest else 0
            if self._latest:
                self._latest.superseded = True
                self._latest.cancel.set()
            self._latest = _Request(task, name, delay)
            self._preparing.set()
            self._wake()

    def prepare(self) -> None:
        """Do what follows a run, without one."""
        with self._changed:
            self._is_to_prepare = True
            self._wake()

    def _wake(self) -> None:
        self._changed.notify_all()
        # One thread for many runs: matplotlib keeps its fonts open for each thread that has drawn.
        if not self._has_thread:
            self._has_thread = True
            threading.Thread(target=self._serve_until_idle, daemon=True).start()

    def stop(self) -> None:
        with self._changed:
            self._is_to_prepare = False
            self._preparing.set()
            if self._latest:
                self._latest.cancel.set()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the runs ended within `timeout`."""
        with self._changed:
            return self._changed.wait_for(
                lambda: not (self._latest or self._is_to_prepare or self._serving), timeout
            )

    def _serve_until_idle(self) -> None:
        while True:
            with self._changed:
                self._serving = False
                self._changed.notify_all()
                has_work = bool(
                    self._changed.wait_for(
                        lambda: self._latest or self._is_to_prepare, _IDLE_SECONDS
                    )
                )
                self._serving = self._has_thread = has_work
                request, self._is_to_prepare = self._latest, False
            if not has_work:
                return
            try:
                if request:
                    self._serve(request)
                else:
                    self._prepare()
            except Exception as error:  # noqa: BLE001 - it goes to the log, and the next request is still served
                message_for(error)

    def _serve(self, request: _Request) -> None:
        problem = None
        try:
            if not request.cancel.wait(request.delay):
                self._measure(request)
        except Cancelled:  # while it still waited
            pass
        except Exception as error:  # noqa: BLE001 - the panel shows it
            problem = error
        with self._changed:
            if request.superseded:
                return
            self._latest = None
        if request.cancel.is_set():
            self._session.end_workers()
        self._on_idle(problem)
        if not request.cancel.is_set():
            self._prepare()

    def _prepare(self) -> None:
        """While nothing is wanted: start a spare worker, and look for faults once in each snapshot."""
        try:
            self._prepare_unless_wanted()
        except (BadValueError, OSError):
            if not self._session.closed:
                raise

    def _prepare_unless_wanted(self) -> None:
        options = read_options(self._session.workload)
        with self._changed:
            if self._latest:
                return
            self._preparing = options.limits.cancel
        # A request lets it finish, so it must not queue.
        if self._session.keeps_workers and not quiet.current():
            self._session.run(
                Task(read_options(self._session.workload), prepare_spare), lambda _: None
            )
        if self._looked_at == options.workload.snapshot.id or self._preparing.is_set():
            return
        if look := self._session.run(Task(options, _look), lambda _: None):
            self._looked_at = options.workload.snapshot.id
            self._session.record(look)

    def _measure(self, request: _Request) -> None:
        result = self._session.run(self._session.in_turn(request.task), self._on_progress)
        if result is None:  # a training, which records itself
            return
        if isinstance(result, Comparison):
            trial = result.trials[0] if result.trials else result.baseline
            stopped_by_user = result.trials and not request.superseded
            if (
                result.swept
                and not any(each.turns for each in result.trials)
                and trial.status == "cancelled"
            ):
                return
            if (
                trial.status == "cancelled"
                and not stopped_by_user
                and trial.turns < interim_tests(1)[0].turns
            ):
                return
        if not _is_empty(result):
            self._session.record(result)
