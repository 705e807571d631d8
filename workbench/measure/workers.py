"""This kernel's server and its warm workers."""

import re
import signal
from pathlib import Path

from workbench.config import Config
from workbench.protocol.messages import Failure, Reading
from workbench.runner.launcher import Launcher
from workbench.runner.pool import WarmPool
from workbench.runner.process import Limits, WorkerLost

launcher = Launcher(
    modules=("workbench.worker.timing.burst", "workbench.worker.intake", "workbench.questions.fit.worker.training"),
    environment={
        "KERAS_BACKEND": "tensorflow",
        "MPLBACKEND": "agg",  # a script's plt.show() would wait for a click
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "TF_USE_LEGACY_KERAS": "0",
    },
)
# By snapshot and Config. A spare, which waits for its Config, has neither that nor a reading.
warm: WarmPool[tuple[Path, Config | None], Reading | None] = WarmPool()


def loss_as_failure(lost: WorkerLost, limits: Limits) -> Failure:
    if lost.cause == "timeout":
        return Failure(
            "timeout",
            f"No step finished within {limits.timeout:g} s. If the code is slow and not stuck, raise `timeout`.",
        )
    if lost.cause == "over_limit":
        return over_limit(limits)
    if lost.cause == "machine_full":
        return Failure(
            "out_of_memory",
            "The worker was ended because the machine was running out of memory. "
            "Try a smaller batch_size, cache or shuffle buffer.",
        )
    said = f" Its last words: {words}" if (words := last_words(lost.output)) else ""
    if lost.cause == "server":
        return Failure(
            "failed", f"The server that starts workers ended.{said} It restarts with the next run.", lost=True
        )
    status = lost.exit_status or 0
    if status == -signal.SIGKILL:
        return Failure(
            "out_of_memory", "The worker was killed, most likely for memory. Try a smaller batch_size.", lost=True
        )
    how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    return Failure(
        "failed",
        f"The worker {how}.{said} Look for native code or an exit call in the model and the data.",
        lost=status < 0,
    )


def over_limit(limits: Limits) -> Failure:
    limit = f"{(limits.max_memory or 0) / 1e6:,.0f} MB"
    return Failure("out_of_memory", f"The peak passed max_memory ({limit}). Try a smaller batch_size, or raise it.")


def last_words(output: str) -> str:
    """The last line of a worker's output that is neither a stack frame nor TensorFlow's chatter."""
    chatter = r"\s|$|[IW]\d{4} |WARNING|To enable|Stack |Extension modules|Fatal Python|===|external/|.*cuInit"
    lines = [line for line in output.splitlines() if not re.match(chatter, line)]
    return f'"{lines[-1][:300]}".' if lines else ""
