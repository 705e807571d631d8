"""Describe this machine for the results file."""

import contextlib
import functools
import importlib.metadata
import platform
from pathlib import Path

from workbench.results.context import Machine
from workbench.runner import memory
from workbench.runner.quiet import usable_cores


def this_machine(gpus: list[str]) -> Machine:
    return Machine(
        system=f"{platform.system()} {platform.machine()}",
        processor=_processor(),
        cores=len(usable_cores()),
        memory=memory.total(),
        gpus=gpus,
        versions=dict(_versions()),
    )


@functools.cache
def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("tf-workbench", "tensorflow", "keras", "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
