"""This process as one task of a real cluster, which the user's launcher has started."""

import dataclasses
import os
from typing import Any

import psutil

from workbench.config import Config
from workbench.config.replication import IN_PROCESSES
from workbench.errors import BadValueError
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext
from workbench.measure.options import OnProgress, RunOptions
from workbench.protocol.calls import Burst, ReadSlurmHosts
from workbench.protocol.entry_point import EntryPoint
from workbench.protocol.hosts import Hosts, read_tf_config
from workbench.protocol.messages import Failure

FOR_THE_CHIEF = "This task worked for the chief, which has the results."


def is_launched() -> bool:
    """Tell whether the environment names a cluster. An unreadable TF_CONFIG is a ValueError."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "")
    in_step = tasks.isdecimal() and int(tasks) > 1 and not _is_interactive_step()
    return bool(read_tf_config(os.environ.get("TF_CONFIG", ""))) or in_step


def _is_interactive_step() -> bool:
    """Tell whether this is `srun --pty`, where the other tasks do not run what is typed."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    # A step that was started from that shell inherits the variable, but its tasks have no terminal.
    try:
        return psutil.Process(int(os.environ["SLURM_TASK_PID"])).terminal() is not None
    except (KeyError, ValueError, psutil.Error):
        return True


def find_hosts(options: RunOptions, join_seconds: float) -> Hosts | None:
    if not is_launched():
        return None
    hosts = read_tf_config(os.environ.get("TF_CONFIG", ""))
    if hosts is None:
        slurm = {name: value for name, value in os.environ.items() if name.startswith("SLURM_")}
        try:
            hosts = RunContext(options, lambda _: None).ask(ReadSlurmHosts(slurm), Config())
        except RunFailed as failed:
            if failed.failure.is_internal_error:
                raise failed.failure.as_error() from None
            raise BadValueError(
                f"Slurm's job step cannot be read ({failed}). Start the command with srun, or set"
                " TF_CONFIG."
            ) from None
    return dataclasses.replace(hosts, join_seconds=join_seconds)


def hosts_for(options: RunOptions, config: Config) -> Hosts | None:
    if options.hosts and config.strategy in IN_PROCESSES:
        return options.hosts.for_strategy(config.strategy)
    return None


def follow(context: RunContext, call: EntryPoint[Any, Any], config: Config) -> Failure | None:
    """Do this task's part until the chief ends it. Only the chief has a time limit."""
    try:
        RunContext(context.options.with_limits(timeout=None), lambda _: None).ask(call, config)
    except RunFailed as failed:
        return failed.failure
    return None


def follow_bursts(options: RunOptions, on_progress: OnProgress) -> dict[Config, Failure]:
    """Do this task's part in each burst that the chief measures, and return those that failed."""
    context = RunContext(options, on_progress)
    failures = {}
    with context.running():
        for config in options.configs:
            hosts = hosts_for(options, config)
            if not (hosts and hosts.takes_part):
                continue
            context.report_progress("working for the chief")
            failure = follow(context, Burst(hosts=hosts), config)
            # A burst ends when the chief closes its connection, so losing the chief is no failure.
            if failure and not failure.lost:
                failures[config] = failure
    return failures
