"""The limits that a container, or a batch system, sets through cgroups."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# The files of the limit and of the usage, and the prefix of the statistics.
_MEMORY_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_MEMORY_V2 = ("memory.max", "memory.current", "")


class MemoryLimit(NamedTuple):
    bytes: int
    usage: Path
    statistics_prefix: str

    def available(self) -> int:
        """Return the free bytes. File cache counts, since Linux drops it before it kills."""
        lines = self.usage.with_name("memory.stat").read_text().splitlines()
        statistics = dict(map(str.split, lines))
        names = [self.statistics_prefix + name for name in ("active_file", "inactive_file")]
        cache = sum(int(statistics.get(name, 0)) for name in names)
        return self.bytes - int(self.usage.read_text()) + cache


def _folders(controller: str) -> Iterator[tuple[Path, bool]]:
    """Yield this process's cgroup and those above it, each with whether it is of version 1."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for part in (own, *own.parents):
                yield _CGROUPS / controllers / part, bool(controllers)


@functools.cache
def memory_limit() -> MemoryLimit | None:
    limits = []
    for folder, is_v1 in _folders("memory"):
        limit, usage, prefix = _MEMORY_V1 if is_v1 else _MEMORY_V2
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            most = int((folder / limit).read_text())
            limits.append(MemoryLimit(most, folder / usage, prefix))
    return min(limits, default=None)


def allowed_cores() -> list[int]:
    """Return the cores that this process may run on.

    Under a quota it gets only the time of `core_count` of them.
    """
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_count() -> int:
    counts = [len(allowed_cores())]
    for folder, is_v1 in _folders("cpu"):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            numbers = " ".join((folder / file).read_text() for file in files)
            quota, period = map(int, numbers.split())
            if quota > 0:
                counts.append(math.ceil(quota / period))
    return min(counts)
