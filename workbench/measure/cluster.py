"""This process as one task of a real cluster, which the user's launcher has started."""

import dataclasses
import os

from workbench.config import Config
from workbench.config.replication import IN_PROCESSES
from workbench.measure.context import Failed, Inquiry
from workbench.measure.options import OnProgress, Question
from workbench.protocol.hosts import Hosts, read_tf_config
from workbench.protocol.messages import Failure

FOR_THE_CHIEF = "This task worked for the chief, which has the results."


def is_launched() -> bool:
    """Whether the environment names a cluster. A TF_CONFIG that cannot be read is a ValueError."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "")
    return bool(read_tf_config(os.environ.get("TF_CONFIG", ""))) or (tasks.isdecimal() and int(tasks) > 1)


def find_hosts(question: Question, join_seconds: float) -> Hosts | None:
    if not is_launched():
        return None
    hosts = read_tf_config(os.environ.get("TF_CONFIG", ""))
    if hosts is None:
        slurm = {name: value for name, value in os.environ.items() if name.startswith("SLURM_")}
        try:
            found = Inquiry(question, lambda _: None).ask(
                "worker.strategies.cluster:slurm_hosts", Config(), environment=slurm
            )
        except Failed as failed:
            found = failed.failure.message
        if isinstance(found, str):
            raise ValueError(
                f"Slurm's job step cannot be read ({found}). Start the command with srun, or set TF_CONFIG."
            )
        hosts = found
    assert hosts
    return dataclasses.replace(hosts, join_seconds=join_seconds)


def hosts_for(question: Question, config: Config) -> Hosts | None:
    return question.hosts.under(config.strategy) if question.hosts and config.strategy in IN_PROCESSES else None


def follow(inquiry: Inquiry, entry: str, config: Config, **options: object) -> Failure | None:
    """Do this task's part, until the chief ends it. The chief has the time limits, and the line to it tells its end."""
    patient = inquiry.changed(limits=dataclasses.replace(inquiry.question.limits, timeout=None))
    try:
        Inquiry(patient, lambda _: None).ask(entry, config, **options)
    except Failed as failed:
        return failed.failure
    return None


def follow_bursts(question: Question, on_progress: OnProgress) -> dict[Config, Failure]:
    """A task's part in each burst that the chief measures across the cluster. Returns those that failed here."""
    inquiry, failures = Inquiry(question, on_progress), {}
    with inquiry.running():
        for config in question.configs:
            if (hosts := hosts_for(question, config)) and hosts.takes_part:
                inquiry.tell("working for the chief")
                # A burst has no end but the chief's.
                if (failure := follow(inquiry, "worker.timing.burst", config, hosts=hosts)) and not failure.lost:
                    failures[config] = failure
    return failures
