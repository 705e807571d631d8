"""The kernel's handle on one worker, with the watchdog that guards each wait for it."""

import contextlib
import os
import signal
import socket
import threading
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Literal

import psutil

from workbench.runner import created, memory
from workbench.runner.child import PAUSING
from workbench.runner.launcher import Launcher, private_opener
from workbench.runner.scratch import new_folder, remove_folder
from workbench.runner.server import NUMBER, kill_group

_WATCH_SECONDS = 0.025
_GRACE_SECONDS = 0.3  # for a turn to end after a cancel, so that its worker can be kept
_LOG_LIMIT = 1_000_000
# A crash's stack dump takes up to half, and what was printed before it matters most.
_TAIL_BYTES = 50_000
_SERVER_START_SECONDS = 600.0  # importing TensorFlow from a network disk can take minutes
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_ENDED = {psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD}
_NOT_RUNNING = {psutil.STATUS_STOPPED, *_ENDED}

Cause = Literal["crashed", "killed_for_memory", "server", "timeout", "over_limit", "machine_full"]


class Cancelled(Exception):
    """The caller asked to stop."""


class WorkerLost(Exception):
    """The worker ended, or was ended, before it answered."""

    def __init__(self, cause: Cause, exit_status: int | None = None, output: str = "") -> None:
        super().__init__(cause)
        self.cause, self.exit_status, self.output = cause, exit_status, output


@dataclass(frozen=True)
class Limits:
    timeout: float | None = None  # seconds without a message
    max_memory: int | None = None  # bytes
    # False where max_memory is about another device, which the caller checks.
    limits_host: bool = True
    # Who else held much of the GPU's memory when the run began, for the caller's messages.
    gpu_holder: str = ""
    cancel: threading.Event = field(default_factory=threading.Event)


class Worker:
    """Runs `entry(channel, payload)` in a process of its own. `entry` is "module:function"."""

    def __init__(self, launcher: Launcher, entry: str, payload: bytes) -> None:
        self._launcher = launcher
        self._folder = new_folder("worker-")
        self._log = self._folder / "log"
        self._job = (entry, str(self._folder), payload)
        self._process: psutil.Process | None = None
        self._closed = False
        self._kills_for_memory = memory.kills_for_memory()
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        self._report, report_end = os.pipe()
        # These stay open until the server has answered: macOS can lose a descriptor that is closed
        # on its way.
        self._sent = [theirs.detach(), private_opener(str(self._log), _APPEND), report_end]
        try:
            self._server = launcher.request(self._sent)
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def fileno(self) -> int:
        return self._connection.fileno()

    @property
    def is_closed(self) -> bool:
        return self._closed

    def is_alive(self) -> bool:
        return not self._closed and self._status() not in _ENDED

    def is_paused(self) -> bool:
        return not self._closed and self._status() == psutil.STATUS_STOPPED

    def private_memory(self) -> int:
        """Return the bytes that ending this worker would free, at most."""
        if self._process:
            with contextlib.suppress(psutil.Error):
                usage = self._process.memory_info()
                return usage.rss - getattr(usage, "shared", 0)
        return 0

    def begin(self, limits: Limits) -> None:
        """Let the worker start on its job now.

        Otherwise the first `receive` does, which also reports any failure.
        """
        with contextlib.suppress(WorkerLost):
            self._begin(limits)

    def resume(self, message: bytes = b"") -> None:
        """Give a paused worker its next turn."""
        assert self._process
        with contextlib.suppress(OSError):  # if it died, `receive` says how
            if self._process.is_running():
                os.killpg(self._process.pid, signal.SIGCONT)
            self._connection.send_bytes(message)

    def receive(self, limits: Limits) -> bytes:
        """Return the worker's next message. On any exception the worker has been ended."""
        try:
            if self._process is None:
                self._begin(limits)
            started = time.monotonic()
            while True:
                ready = wait([self._connection, self._report], _WATCH_SECONDS)
                self._watch(limits, started)
                if self._connection in ready:
                    break
                if ready:
                    raise self._ended()
            try:
                message = self._connection.recv_bytes()
            except (EOFError, OSError):
                raise self._ended() from None
            if message.startswith(PAUSING):
                while self._status() not in _NOT_RUNNING:
                    time.sleep(0.0005)
                    self._watch(limits, started)
            created.stamp(self._folder)
            return message[1:]
        except BaseException as error:
            if isinstance(error, WorkerLost):
                error.output = error.output or self.output()
            self.close()
            raise

    def output(self) -> str:
        """Return the end of what the worker has printed. `close` removes it."""
        return _tail(self._log)

    def close(self) -> None:
        if self._closed:
            return
        was_running = not self.is_paused()
        self._closed = True
        self._connection.close()
        self._close_sent()
        if self._process and self._process.is_running():
            kill_group(self._process.pid)
            wait([self._report], 5)  # its memory is free only once it is gone
        os.close(self._report)
        if was_running:
            created.stamp(self._folder)
        remove_folder(self._folder)

    def _begin(self, limits: Limits) -> None:
        started = time.monotonic()
        while not wait([self._report], _WATCH_SECONDS):
            if limits.cancel.is_set():
                raise Cancelled
            if time.monotonic() - started > _SERVER_START_SECONDS:
                self._launcher.stop()
            if self._server.poll() is not None:
                self._close_sent()  # so that the report's pipe ends
        self._close_sent()
        pid = self._read_report()
        if pid is None:
            raise WorkerLost("server", output=_tail(self._launcher.log))
        try:
            self._process = psutil.Process(pid)
            self._connection.send(self._job)
        except (psutil.Error, OSError):
            raise self._ended() from None

    def _close_sent(self) -> None:
        while self._sent:
            os.close(self._sent.pop())

    def _watch(self, limits: Limits, started: float) -> None:
        assert self._process
        if limits.cancel.is_set() and time.monotonic() - started > _GRACE_SECONDS:
            raise Cancelled
        if limits.timeout is not None and time.monotonic() - started > limits.timeout:
            raise WorkerLost("timeout")
        if memory.spare() < 0:
            raise WorkerLost("machine_full")
        most = limits.max_memory if limits.limits_host else None
        with contextlib.suppress(psutil.Error, OSError):
            if most and self._process.memory_info().rss > most:
                raise WorkerLost("over_limit")
            if self._log.stat().st_size > _LOG_LIMIT:
                os.truncate(self._log, 0)

    def _status(self) -> str:
        try:
            return self._process.status() if self._process else psutil.STATUS_DEAD
        except psutil.Error:
            return psutil.STATUS_DEAD

    def _read_report(self) -> int | None:
        data = os.read(self._report, NUMBER.size)
        return NUMBER.unpack(data)[0] if data else None

    def _ended(self) -> WorkerLost:
        if not wait([self._report], 5):  # it closed its channel and lives on
            return WorkerLost("crashed")
        status = self._read_report()
        if status == -signal.SIGKILL and memory.kills_for_memory() > self._kills_for_memory:
            return WorkerLost("killed_for_memory", status)
        return WorkerLost("server" if status is None else "crashed", status)


def ready_among(workers: list[Worker], seconds: float) -> list[Worker]:
    """Return the workers that have a message, or have ended."""
    ready = wait([worker.fileno() for worker in workers], seconds)
    return [worker for worker in workers if worker.fileno() in ready]


def _tail(log: Path | None) -> str:
    if log is None or not log.exists():
        return ""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace")
