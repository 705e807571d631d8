"""Describe this machine for the results file."""

import contextlib
import functools
import platform
from pathlib import Path

from workbench.results.context import Machine
from workbench.runner import container, memory


def this_machine(gpus: list[str], versions: dict[str, str]) -> Machine:
    return Machine(
        system=f"{platform.system()} {platform.machine()}",
        processor=_processor(),
        cores=container.core_count(),
        memory=memory.total(),
        gpus=gpus,
        versions=versions,
    )


@functools.cache
def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
