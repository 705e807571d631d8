"""Where does the profiler see the time go?"""

import functools
import os
import shutil
import tempfile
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
    workload: WorkloadInfo,
    config: Config | None,
    logdir: str | os.PathLike[str] = LOGDIR,
    timeout: float = TIMEOUT,
) -> Task[Profile]:
    options = without_cluster(read_options(workload, config, timeout))
    folder = writable_folder(logdir, "The trace", "logdir")
    return Task(options, functools.partial(profile, logdir=folder))


def profile(options: RunOptions, on_progress: OnProgress, logdir: Path | None) -> Profile:
    context = RunContext(options, on_progress)
    fields: dict[str, Any] = {}

    def attempt() -> None:
        context.report_progress("profiling", 0.1)
        # What a worker writes into `logdir` would stay private to it, so the trace is copied there.
        with tempfile.TemporaryDirectory(dir=options.workload.folder) as written:
            client = context.start(ProfileSteps(Path(written) if logdir else None))
            try:
                while (received := client.receive()) is not None:
                    context.notes += received.pop("notes", [])
                    fields.update(received)
                    context.report_progress("reading the trace", 0.8)
            finally:
                client.close()
                if logdir:
                    _copy_files(Path(written), logdir)

    with context.running():
        context.with_room(attempt)
    return Profile(**context.answer(), **fields, logdir=str(logdir) if logdir and fields else None)


def _copy_files(source: Path, target: Path) -> None:
    """Copy a tree, but unlike `copytree` leave the permissions of the user's folder alone."""
    for file in filter(Path.is_file, source.rglob("*")):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
