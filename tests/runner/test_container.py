"""A container's limits, from files as the kernel writes them."""

import pytest

from workbench.measure.machine import this_machine
from workbench.runner import container, memory

pytestmark = pytest.mark.quick

GB = 10**9
# After a large data set has been read twice, its file cache fills the container.
VERSION_2 = {
    "membership": "0::/pod/job\n",
    "pod/memory.max": 4 * GB,
    "pod/memory.current": 4 * GB - 1000,
    "pod/memory.stat": f"anon {GB}\nactive_file {2 * GB}\ninactive_file {GB // 2}\n",
    "pod/cpu.max": "250000 100000\n",
    "pod/job/memory.max": "max\n",
    "pod/job/cpu.max": "max 100000\n",
}
VERSION_1 = {
    "membership": "4:memory:/job\n3:cpu,cpuacct:/job\n2:cpuset:/\n",
    "memory/job/memory.limit_in_bytes": 4 * GB,
    "memory/job/memory.usage_in_bytes": 4 * GB - 1000,
    "memory/job/memory.stat": (
        f"active_file 7\ntotal_active_file {2 * GB}\ntotal_inactive_file {GB // 2}\n"
    ),
    "cpu,cpuacct/job/cpu.cfs_quota_us": 250000,
    "cpu,cpuacct/job/cpu.cfs_period_us": 100000,
    "cpu,cpuacct/cpu.cfs_quota_us": -1,
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_file_cache_is_free_and_a_quota_limits_the_cores(files, tmp_path, monkeypatch):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(container, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(container, "_CGROUPS", tmp_path)
    monkeypatch.setattr(container, "memory_limit", container.memory_limit.__wrapped__)
    monkeypatch.setattr(container, "allowed_cores", lambda: list(range(64)))
    assert memory.available() == 2.5 * GB + 1000
    machine = this_machine([], {})
    assert (machine.memory, machine.cores) == (4 * GB, 3)
