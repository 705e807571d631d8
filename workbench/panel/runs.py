"""The panel's measurements, in a thread of their own so that the kernel stays free."""

import dataclasses
import threading
from collections.abc import Callable

from workbench.analysis.compare import Progress
from workbench.analysis.session import Session
from workbench.config import Config
from workbench.records.statistics import looks

DEBOUNCE_SECONDS = 0.1
_IDLE_SECONDS = 600


@dataclasses.dataclass
class _Request:
    config: Config
    delay: float
    cancel: threading.Event = dataclasses.field(default_factory=threading.Event)
    superseded: bool = False


class Runs:
    """Runs the latest request. A newer one cancels the older, which is dropped unless it had got far."""

    def __init__(
        self,
        session: Session,
        on_progress: Callable[[Progress], None],
        on_idle: Callable[[str], None],
    ) -> None:
        self._session, self._on_progress, self._on_idle = session, on_progress, on_idle
        self._latest: _Request | None = None
        self._serving = self._has_thread = False
        self._changed = threading.Condition()

    @property
    def busy(self) -> bool:
        return self._latest is not None

    def request(self, config: Config, debounced: bool) -> None:
        with self._changed:
            if self._latest:
                self._latest.superseded = True
                self._latest.cancel.set()
            self._latest = _Request(config, DEBOUNCE_SECONDS if debounced else 0)
            self._changed.notify_all()
            # One thread for many runs: matplotlib keeps its fonts open for each thread that has drawn.
            if not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._serve_until_idle, daemon=True).start()

    def stop(self) -> None:
        with self._changed:
            if self._latest:
                self._latest.cancel.set()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the runs ended within `timeout`."""
        with self._changed:
            return self._changed.wait_for(lambda: not (self._latest or self._serving), timeout)

    def _serve_until_idle(self) -> None:
        while True:
            with self._changed:
                self._serving = False
                self._changed.notify_all()
                request = self._changed.wait_for(lambda: self._latest, _IDLE_SECONDS)
                self._serving = self._has_thread = request is not None
            if request is None:
                return
            self._serve(request)

    def _serve(self, request: _Request) -> None:
        problem = ""
        try:
            if not request.cancel.wait(request.delay):
                self._measure(request)
        except Exception as error:  # noqa: BLE001 - the panel shows a sentence, never a traceback
            problem = str(error) if isinstance(error, ValueError) else f"The run failed: {error!r}"
        with self._changed:
            if request.superseded:
                return
            self._latest = None
        if request.cancel.is_set():
            self._session.end_workers()
        self._on_idle(problem)

    def _measure(self, request: _Request) -> None:
        question = self._session.question([request.config] if request.config != Config() else [])
        limits = dataclasses.replace(question.limits, cancel=request.cancel)
        comparison = self._session.measure(dataclasses.replace(question, limits=limits), self._on_progress)
        trial = comparison.trials[0] if comparison.trials else comparison.baseline
        stopped_by_user = comparison.trials and not request.superseded
        if trial.status != "cancelled" or stopped_by_user or trial.turns >= looks(question.effort)[0].turns:
            self._session.record(comparison)
