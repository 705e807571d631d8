"""Where does the profiler see the time go?"""

import functools
import os
from pathlib import Path
from typing import Any

from workbench.config import Config
from workbench.measure.arguments import TIMEOUT, read_options, without_cluster
from workbench.measure.context import RunContext
from workbench.measure.options import OnProgress, RunOptions, Task, WorkloadInfo
from workbench.questions.profile.calls import ProfileSteps
from workbench.questions.profile.record import Profile
from workbench.results.files import writable_folder

LOGDIR = "logs/"


def profile_task(
    workload: WorkloadInfo, config: Config | None, logdir: str | os.PathLike[str] = LOGDIR, timeout: float = TIMEOUT
) -> Task[Profile]:
    options = without_cluster(read_options(workload, config, timeout))
    return Task(options, functools.partial(profile, logdir=writable_folder(logdir, "The trace", "logdir")))


def profile(options: RunOptions, on_progress: OnProgress, logdir: Path | None) -> Profile:
    context = RunContext(options, on_progress)
    fields: dict[str, Any] = {}

    def attempt() -> None:
        context.report_progress("profiling", 0.1)
        client = context.start(ProfileSteps(logdir))
        while (received := client.receive()) is not None:
            context.notes += received.pop("notes", [])
            fields.update(received)
            context.report_progress("reading the trace", 0.8)
        client.close()

    with context.running():
        context.with_room(attempt)
    return Profile(**context.answer(), **fields, logdir=str(logdir) if logdir and fields else None)
