"""The limits that a container, or a batch system, sets through cgroups."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class MemoryLimit(NamedTuple):
    bytes: int
    usage: Path
    statistics_prefix: str

    def available(self) -> int:
        """File cache counts as free, recently read or not: the kernel drops it before it kills anything."""
        statistics = dict(
            line.split() for line in self.usage.with_name("memory.stat").read_text().splitlines()
        )
        cache = sum(
            int(statistics.get(self.statistics_prefix + name, 0))
            for name in ("active_file", "inactive_file")
        )
        return self.bytes - int(self.usage.read_text()) + cache


def _folders(controller: str) -> Iterator[tuple[Path, bool]]:
    """This process's cgroup and those above it, each with whether it is of version 1."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (
                (_CGROUPS / controllers / part, bool(controllers)) for part in (own, *own.parents)
            )


@functools.cache
def memory_limit() -> MemoryLimit | None:
    limits = []
    for folder, is_v1 in _folders("memory"):
        limit, usage = (
            ("memory.limit_in_bytes", "memory.usage_in_bytes")
            if is_v1
            else ("memory.max", "memory.current")
        )
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(
                MemoryLimit(
                    int((folder / limit).read_text()), folder / usage, "total_" if is_v1 else ""
                )
            )
    return min(limits, default=None)


def allowed_cores() -> list[int]:
    """The cores that this process may run on.

    Under a quota it gets only the time of `core_count` of them.
    """
    return (
        sorted(os.sched_getaffinity(0))
        if hasattr(os, "sched_getaffinity")
        else list(range(os.cpu_count() or 1))
    )


def core_count() -> int:
    counts = [len(allowed_cores())]
    for folder, is_v1 in _folders("cpu"):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            quota, period = map(
                int, " ".join((folder / file).read_text() for file in files).split()
            )
            counts += [math.ceil(quota / period)] if quota > 0 else []
    return min(counts)
