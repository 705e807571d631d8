"""How much memory the machine, or the container, has left."""

import functools
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
# Limit, usage, and the statistic for the part of the usage that is only file cache.
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


@functools.cache
def _tightest_cgroup() -> tuple[int, Path, str] | None:
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return None
    limits = []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers not in {"", "memory"}:
            continue
        limit, usage, cache = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controllers / part for part in (own, *own.parents)):
            try:
                limits.append((int((folder / limit).read_text()), folder / usage, cache))
            except (OSError, ValueError):  # absent, or "max"
                continue
    return min((entry for entry in limits if entry[0] < psutil.virtual_memory().total), default=None)


def total() -> int:
    cgroup = _tightest_cgroup()
    return cgroup[0] if cgroup else psutil.virtual_memory().total


def available() -> int:
    free = psutil.virtual_memory().available
    if cgroup := _tightest_cgroup():
        limit, usage, cache = cgroup
        statistics = dict(line.split() for line in usage.with_name("memory.stat").read_text().splitlines())
        free = min(free, limit - int(usage.read_text()) + int(statistics.get(cache, 0)))
    return free


def reserve() -> int:
    """What must stay free, so that the watchdog acts before the machine swaps."""
    return min(max(total() // 20, 200_000_000), 2_000_000_000)


def spare() -> int:
    return available() - reserve()


def holds(peak: int) -> bool:
    """Whether a process with this peak leaves room for the system and a kernel."""
    return peak < 0.8 * total()
