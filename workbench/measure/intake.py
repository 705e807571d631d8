"""Have a worker run the user's script or functions once, to take the snapshot."""

import contextlib
from pathlib import Path

from workbench.capture.workload import Workload
from workbench.config import Config
from workbench.measure.client import RunFailed, last_output_line, start_worker
from workbench.protocol.entry_point import EntryPoint
from workbench.runner.process import Limits


def capture_in_worker(call: EntryPoint[Workload], name: str, folder: Path) -> Workload:
    """`name` is what messages call the user's code."""
    try:
        with contextlib.closing(start_worker(call, folder, Config(), Limits())) as client:
            return client.receive()
    except RunFailed as failed:
        failure, lost = failed.failure, failed.lost
    if lost and lost.cause == "crashed" and (lost.exit_status or 0) > 0:
        quote = f" It said: {line}" if (line := last_output_line(lost.output)) else ""
        failure = failure.with_message(f"It exited with status {lost.exit_status}.{quote} Check its arguments.")
    if lost:
        failure = failure.with_message(f"{name} did not reach its training. {failure.message}")
    raise failure.as_error()
