"""What the knobs `strategy`, `replicas`, `redundancy` and `coding` ask for together."""

from dataclasses import dataclass

from workbench.config import Config, changed
from workbench.errors import BadValueError

IN_PROCESSES = ("multi_worker", "parameter_server", "coded")
MOST_LOCAL_REPLICAS = 32  # each is a process of about 400 MB


@dataclass(frozen=True)
class Replication:
    strategy: str
    replicas: int
    redundancy: int = 1


def replication(config: Config, hosts: int | None = None) -> Replication | None:
    """Return what the Config asks for, or None unless its strategy runs in several processes.

    `hosts` is the number of workers of a real cluster.
    """
    if config.strategy not in IN_PROCESSES:
        return None
    if config.strategy != "coded":
        return Replication(config.strategy, hosts or config.replicas or 2)
    replicas = hosts or config.replicas or (config.redundancy or 2) + 1
    return Replication("coded", replicas, coded_redundancy(replicas, config.redundancy))


def coded_redundancy(replicas: int, requested: int | None) -> int:
    """Return the requested redundancy, if it is possible.

    The default is the smallest possible one above 1, since 1 saves no bytes.
    """
    possible = [size - 1 for size in range(2, replicas + 1) if replicas % size == 0]
    if not possible:
        raise BadValueError(
            "The coded strategy needs 2 replicas or more, but got 1. Raise replicas, or leave it"
            " out."
        )
    if requested and requested not in possible:
        raise BadValueError(
            f"Coded workers form groups of redundancy + 1, and {replicas} replicas cannot form"
            f" groups of {requested + 1}. Use redundancy={' or '.join(map(str, possible))}, or"
            f" replicas={requested + 1}."
        )
    return requested or next((redundancy for redundancy in possible if redundancy > 1), 1)


def in_one_process(config: Config) -> Config:
    """Return the same setting on one device, if its strategy needs several processes."""
    if config.strategy not in IN_PROCESSES:
        return config
    return changed(config, strategy=None, replicas=None, redundancy=None, coding=None)
