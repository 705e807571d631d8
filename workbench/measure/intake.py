"""Have a worker write the snapshot: of the user's script or functions, or with trained weights."""

import contextlib
import os
import sys
from pathlib import Path

from workbench.config import Config
from workbench.measure.client import RunFailed, last_output_line, start_worker
from workbench.measure.crowding import Crowding
from workbench.measure.gpus import GpuChoice
from workbench.protocol.entry_point import EntryPoint
from workbench.protocol.job import Reply
from workbench.protocol.messages import StillRunning
from workbench.runner.process import Limits


def capture_in_worker(call: EntryPoint[Reply], unfinished: str, folder: Path) -> Reply:
    """Run the call in a worker. If the worker is lost, `unfinished` opens the error's message."""
    limits = Limits(gpu_holder=GpuChoice.first_in(os.environ).holder())

    def attempt() -> Reply:
        with contextlib.closing(start_worker(call, folder, Config(), limits)) as client:
            while isinstance(reply := client.receive(), StillRunning):
                _say_where(reply, client.worker.output())
            return reply

    try:
        return Crowding().retrying(attempt)
    except RunFailed as failed:
        failure = failed.failure
        lost = failed.lost
    if lost and lost.cause == "crashed" and (lost.exit_status or 0) > 0:
        line = last_output_line(lost.output)
        quote = f" It said: {line}" if line else ""
        failure = failure.with_message(
            f"It exited with status {lost.exit_status}.{quote} Check its arguments."
        )
    if lost:
        failure = failure.with_message(f"{unfinished} {failure.message}")
    raise failure.as_error()


def _say_where(running: StillRunning, output: str) -> None:
    text = f"After {running.seconds:.0f} s, {running.name} has not reached its training."
    if running.place:
        text += f" It is at {running.place}."
    if line := last_output_line(output):
        text += f" It last printed {line}"
    print(text, file=sys.stderr, flush=True)
