"""Have a worker write the snapshot: from the user's script or functions, or with trained weights."""

import contextlib
import os
from pathlib import Path

from workbench.config import Config
from workbench.measure.client import RunFailed, last_output_line, start_worker
from workbench.measure.crowding import Crowding
from workbench.measure.gpus import GpuChoice
from workbench.protocol.entry_point import EntryPoint
from workbench.protocol.job import Reply
from workbench.runner.process import Limits


def capture_in_worker(call: EntryPoint[Reply], unfinished: str, folder: Path) -> Reply:
    """`unfinished` is the sentence that opens the message if the worker is lost."""
    limits = Limits(gpu_holder=GpuChoice.first_in(os.environ).holder())

    def attempt() -> Reply:
        with contextlib.closing(start_worker(call, folder, Config(), limits)) as client:
            return client.receive()

    try:
        return Crowding().retrying(attempt)
    except RunFailed as failed:
        failure, lost = failed.failure, failed.lost
    if lost and lost.cause == "crashed" and (lost.exit_status or 0) > 0:
        quote = f" It said: {line}" if (line := last_output_line(lost.output)) else ""
        failure = failure.with_message(f"It exited with status {lost.exit_status}.{quote} Check its arguments.")
    if lost:
        failure = failure.with_message(f"{unfinished} {failure.message}")
    raise failure.as_error()
