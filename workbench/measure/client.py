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
        self.failure, self.lost = failure, lost

    @property
    def may_be_crowding(self) -> bool:
        """Whether it ran out of memory that other workers may have held."""
        return self.failure.status == "out_of_memory" and not (
            self.lost and self.lost.cause == "over_limit"
        )


class WorkerClient(Generic[Reply, Command]):
    def __init__(self, worker: Worker, limits: Limits) -> None:
        self.worker, self.limits = worker, limits

    def receive(self) -> Reply:
        """The next reply. A failure ends the worker, and raises RunFailed."""
        try:
            reply: Reply | Failure = pickle.loads(self.worker.receive(self.limits))
        except WorkerLost as lost:
            raise self._failed(loss_as_failure(lost, self.limits), lost.output, lost) from None
        if isinstance(reply, Failure):
            raise self._failed(reply, self.worker.output())
        return reply

    def resume(self, command: Command | None = None) -> None:
        self.worker.resume(b"" if command is None else pickle.dumps(command))

    @property
    def has_worker(self) -> bool:
        return not self.worker.is_closed

    def close(self) -> None:
        self.worker.close()

    stop = close

    @classmethod
    def first_ready(cls, clients: Sequence[Self]) -> Self:
        """A client with a reply waiting.

        After a second without one, the first: only `receive` enforces the limits.
        """
        ready = ready_among([client.worker for client in clients], 1.0)
        return next((client for client in clients if client.worker in ready), clients[0])

    def _failed(self, failure: Failure, output: str, lost: WorkerLost | None = None) -> RunFailed:
        self.close()
        failure = blaming(failure, self.limits.gpu_holder)
        log = f"The end of the worker's log:\n{output}" if output.strip() else ""
        failure = dataclasses.replace(
            failure, details="\n".join(filter(None, [failure.details, log]))
        )
        level = logging.ERROR if failure.is_internal_error else logging.INFO
        _logger.log(level, "Worker %s: %s\n%s", self.worker.pid, failure.message, failure.details)
        return RunFailed(failure, lost)


def start_worker(
    call: EntryPoint[Reply, Command], snapshot: Path, config: Config, limits: Limits
) -> WorkerClient[Reply, Command]:
    """Start a worker and return at once, while it is still loading."""
    if limits.cancel.is_set():
        raise Cancelled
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
    if lost.cause == "timeout":
        remedy = "If the code is slow and not stuck, raise `timeout`."
        return Failure("timeout", f"No step finished within {limits.timeout:g} s. {remedy}")
    if lost.cause == "over_limit":
        limit = f"{(limits.max_memory or 0) / 1e6:,.0f} MB"
        return Failure(
            "out_of_memory",
            f"The peak passed max_memory ({limit}). Try a smaller batch_size, or raise it.",
        )
    if lost.cause == "machine_full":
        cause = "The worker was ended because the machine was running out of memory."
        return Failure(
            "out_of_memory", f"{cause} Try a smaller batch_size, cache or shuffle buffer."
        )
    quote = f" Its last words: {line}" if (line := last_output_line(lost.output)) else ""
    if lost.cause == "server":
        message = f"The server that starts workers ended.{quote} It restarts with the next run."
        return Failure("failed", message, lost=True)
    status = lost.exit_status or 0
    if lost.cause == "killed_for_memory":
        message = "The system killed the worker for lack of memory. Try a smaller batch_size."
        return Failure("out_of_memory", message, lost=True)
    if status == -signal.SIGKILL:
        remedy = "Run it again. If a job scheduler or a memory watchdog did that, see its log."
        return Failure(
            "failed", f"The worker was killed from outside (SIGKILL). {remedy}", lost=True
        )
    if full := full_gpu(line):  # CUDA's libraries abort the process
        return full
    how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    message = (
        f"The worker {how}.{quote} Look for native code or an exit call in the model and the data."
    )
    return Failure("failed", message, lost=status < 0)


def last_output_line(output: str) -> str:
    """The last line of a worker's output that is neither a stack frame nor TensorFlow's routine logging."""
    routine = (
        r"\s|$|[IW]\d{4} |WARNING|To enable|Stack |Extension modules|Fatal"
        r" Python|===|external/|.*cuInit"
    )
    lines = [line for line in output.splitlines() if not re.match(routine, line)]
    return f'"{lines[-1][:300]}".' if lines else ""
