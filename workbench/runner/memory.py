"""How much memory the machine, or the container, has left."""

import contextlib
from pathlib import Path

import psutil

from workbench.runner import container


def total() -> int:
    limit = container.memory_limit()
    whole = psutil.virtual_memory().total
    return min(limit.bytes, whole) if limit else whole


def available() -> int:
    limit = container.memory_limit()
    machine = psutil.virtual_memory()
    if limit and limit.bytes < machine.total:
        return min(machine.available, limit.available())
    return machine.available


def reserve() -> int:
    """Return the bytes that must stay free, so that the watchdog acts before the machine swaps."""
    return min(max(total() // 20, 200_000_000), 2_000_000_000)


def spare() -> int:
    return available() - reserve()


def kills_for_memory() -> int:
    """Return how many processes Linux has killed for memory, also for a container's limit.

    It is 0 elsewhere.
    """
    with contextlib.suppress(OSError):
        counters = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
        return int(counters.get("oom_kill", 0))
    return 0


def holds(peak: int) -> bool:
    """Return whether a process with this peak leaves room for the system and a kernel."""
    return peak < 0.8 * total()
