"""`WorkerClient`: the one way in which the kernel calls a worker."""

import dataclasses
import logging
import pickle
import re
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Generic, Self

from workbench.config import Config
from workbench.measure import workers
from workbench.protocol.entry_point import EntryPoint, Request
from workbench.protocol.job import Command, Reply
from workbench.protocol.messages import Failure
from workbench.protocol.out_of_memory import blaming, full_gpu
from workbench.runner.process import Cancelled, Limits, Worker, WorkerLost, ready_among

_logger = logging.getLogger(__name__)


class RunFailed(Exception):
    """Ends a question.

    `lost` is set if the worker exited or was killed without reporting a failure.
    """

    def __init__(self, failure: Failure, lost: WorkerLost | None = None) -> None:
        super().__init__(failure.message)
        self.failure = failure
        self.lost = lost

    @property
    def may_be_crowding(self) -> bool:
        """Whether it ran out of memory that other workers may have held."""
        if self.lost and self.lost.cause == "over_limit":
            return False
        return self.failure.status == "out_of_memory"


@dataclasses.dataclass(eq=False)
class WorkerClient(Generic[Reply, Command]):
    worker: Worker
    limits: Limits

    def receive(self) -> Reply:
        """Return the next reply. A failure ends the worker, and raises RunFailed."""
        try:
            reply: Reply | Failure = pickle.loads(self.worker.receive(self.limits))
        except WorkerLost as lost:
            raise self._failed(loss_as_failure(lost, self.limits), lost.output, lost) from None
        if isinstance(reply, Failure):
            raise self._failed(reply, self.worker.output())
        return reply

    def resume(self, command: Command | None = None) -> None:
        self.worker.resume(b"" if command is None else pickle.dumps(command))

    def close(self) -> None:
        self.worker.close()

    @classmethod
    def first_ready(cls, clients: Sequence[Self]) -> Self:
        """Return a client that has a reply waiting.

        After a second without one, return the first: only `receive` enforces the limits.
        """
        ready = ready_among([client.worker for client in clients], 1.0)
        return next((client for client in clients if client.worker in ready), clients[0])

    def _failed(self, failure: Failure, output: str, lost: WorkerLost | None = None) -> RunFailed:
        self.close()
        failure = blaming(failure, self.limits.gpu_holder)
        if output.strip():
            details = f"{failure.details}\nThe end of the worker's log:\n{output}"
            failure = dataclasses.replace(failure, details=details.removeprefix("\n"))
        level = logging.ERROR if failure.is_internal_error else logging.INFO
        _logger.log(level, "Worker %s: %s\n%s", self.worker.pid, failure.message, failure.details)
        return RunFailed(failure, lost)


def raise_if_cancelled(limits: Limits) -> None:
    if limits.cancel.is_set():
        raise Cancelled


def start_worker(
    call: EntryPoint[Reply, Command], snapshot: Path, config: Config, limits: Limits
) -> WorkerClient[Reply, Command]:
    """Start a worker and return at once, while it is still loading."""
    raise_if_cancelled(limits)
    worker = Worker(
        workers.launcher, f"{workers.MAIN}:main", pickle.dumps(Request(call, snapshot, config))
    )
    try:
        worker.begin(limits)
    except BaseException:
        worker.close()
        raise
    _logger.debug("Worker %s: %s under %r", worker.pid, type(call).__name__, config)
    return WorkerClient(worker, limits)


def loss_as_failure(lost: WorkerLost, limits: Limits) -> Failure:
    """Explain why a worker ended without reporting a failure, and what to do about it."""
    if lost.cause == "timeout":
        return Failure(
            "timeout",
            f"No step finished within {limits.timeout:g} s. If the code is slow and not stuck,"
            " raise `timeout`.",
        )
    if lost.cause == "over_limit":
        return Failure(
            "out_of_memory",
            f"The peak passed max_memory ({(limits.max_memory or 0) / 1e6:,.0f} MB). Try a smaller"
            " batch_size, or raise it.",
        )
    if lost.cause == "machine_full":
        return Failure(
            "out_of_memory",
            "The worker was ended because the machine was running out of memory. Try a smaller"
            " batch_size, cache or shuffle buffer.",
        )
    if lost.cause == "killed_for_memory":
        return Failure(
            "out_of_memory",
            "The system killed the worker for lack of memory. Try a smaller batch_size.",
            lost=True,
        )
    line = last_output_line(lost.output)
    quote = f" Its last words: {line}" if line else ""
    if lost.cause == "server":
        return Failure(
            "failed",
            f"The server that starts workers ended.{quote} It restarts with the next run.",
            lost=True,
        )
    status = lost.exit_status or 0
    if status == -signal.SIGKILL:
        return Failure(
            "failed",
            "The worker was killed from outside (SIGKILL). Run it again. If a job scheduler or a"
            " memory watchdog did that, see its log.",
            lost=True,
        )
    how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    # CUDA's libraries abort the process when the GPU is full.
    return full_gpu(line) or Failure(
        "failed",
        f"The worker {how}.{quote} Look for native code or an exit call in the model and the data.",
        lost=status < 0,
    )


def last_output_line(output: str) -> str:
    """Quote a worker's last line that is no stack frame, nor TensorFlow's routine logging."""
    routine = (
        r"\s|$|[IW]\d{4} |WARNING|To enable|Stack |Extension modules|Fatal"
        r" Python|===|external/|.*cuInit"
    )
    lines = [line for line in output.splitlines() if not re.match(routine, line)]
    return f'"{lines[-1][:300]}".' if lines else ""
