"""One measurement at a time in this process, and a watch on what else uses the machine."""

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from workbench.runner.container import allowed_cores
from workbench.runner.process import Cancelled

_MARKER = "tf-workbench-measuring-"
_measuring = threading.RLock()  # a diagnosis holds it while it compares
# Of the measurement that holds it, and of those nested in that one.
_cancels: list[threading.Event] = []
WAITING = "waiting for another measurement"


@contextlib.contextmanager
def sole_measurement(cancel: threading.Event, on_wait: Callable[[], None]) -> Iterator[None]:
    """Queue behind this process's other measurements, and let other processes know."""
    if not _measuring.acquire(blocking=False):
        awaited: threading.Event | None = cancel
        while not _measuring.acquire(timeout=0.05):
            if cancel.is_set():
                raise Cancelled
            if current() is not awaited:
                awaited = current()
                on_wait()
    _cancels.append(cancel)
    try:
        # An empty file outside the private folder, because other users must see its name.
        with tempfile.NamedTemporaryFile(prefix=f"{_MARKER}{os.getpid()}-"):
            yield
    finally:
        _cancels.pop()
        _measuring.release()


def current() -> threading.Event | None:
    """Return the event that cancels the measurement that runs now."""
    return next(iter(_cancels[:]), None)


def others_measuring() -> bool:
    found = False
    for marker in Path(tempfile.gettempdir()).glob(_MARKER + "*"):
        pid = marker.name.removeprefix(_MARKER).partition("-")[0]
        with contextlib.suppress(OSError):
            if _started_before(pid, marker.stat().st_mtime):
                found |= int(pid) != os.getpid()
            else:
                marker.unlink()  # left by a killed process
    return found


def _started_before(pid: str, moment: float) -> bool:
    try:
        process = psutil.Process(int(pid))
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < moment + 2
    except (psutil.Error, ValueError, OverflowError):
        return False


class LoadMeter:
    """The share of the usable cores that anything but the running worker takes during turns."""

    def __init__(self) -> None:
        self._cores = allowed_cores()
        self._busy = self._elapsed = 0.0

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        busy, started = self._busy_seconds(), time.monotonic()
        yield
        self._busy += self._busy_seconds() - busy
        self._elapsed += time.monotonic() - started

    def discount(self, worker_cpu_seconds: float) -> None:
        self._busy -= worker_cpu_seconds

    def foreign_share(self) -> float:
        return max(0.0, self._busy / self._elapsed / len(self._cores)) if self._elapsed else 0.0

    def _busy_seconds(self) -> float:
        times = psutil.cpu_times(percpu=True)
        cores = [times[core] for core in self._cores if core < len(times)]
        return sum(
            core.user + core.nice + core.system + getattr(core, "steal", 0) for core in cores
        )
