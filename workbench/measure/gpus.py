"""What NVIDIA's driver says of the GPUs.

Asking through NVML, unlike through TensorFlow, takes none of their memory.
"""

import contextlib
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import psutil
import pynvml

from workbench.capture.workload import Workload
from workbench.compat import memory_growth
from workbench.config.pins import is_cpu
from workbench.measure import cuda_order, workers

_logger = logging.getLogger(__name__)
# With more than this in other hands, a model that needs 70% of the GPU no longer fits.
_HELD_SHARE = 0.3
_FULL_SHARE = 0.93  # TensorFlow leaves the last 6% alone
_NOT_TOLD = (
    pynvml.NVMLError_NotSupported,
    pynvml.NVMLError_NoPermission,
    pynvml.NVMLError_FunctionNotFound,
)


@dataclass(frozen=True)
class Card:
    name: str
    uuid: str
    # In bytes. Both are 0 where the driver does not say, or where the card is divided by MIG.
    total: int
    used: int
    processes: dict[int, int]  # process id -> bytes; 0 where the driver does not say, as under WSL2
    is_divided: bool = False  # into instances, by MIG

    @property
    def is_full(self) -> bool:
        return self.used > _FULL_SHARE * self.total


def read_cards() -> list[Card]:
    """Return no cards without a driver, and raise pynvml.NVMLError if the driver is broken."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_LibraryNotFound:
        return []
    try:
        return [
            _card(pynvml.nvmlDeviceGetHandleByIndex(index))
            for index in range(pynvml.nvmlDeviceGetCount())
        ]
    finally:
        pynvml.nvmlShutdown()


def _card(handle: object) -> Card:
    total = used = 0
    running = []
    is_divided = False
    with contextlib.suppress(*_NOT_TOLD):
        is_divided = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    with contextlib.suppress(*_NOT_TOLD):
        if not is_divided:  # what other instances use is not taken from ours
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            total = memory.total
            used = memory.used
    with contextlib.suppress(*_NOT_TOLD):
        running = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    processes = {process.pid: process.usedGpuMemory or 0 for process in running}
    return Card(
        pynvml.nvmlDeviceGetName(handle),
        pynvml.nvmlDeviceGetUUID(handle),
        total,
        used,
        processes,
        is_divided,
    )


def cards() -> list[Card]:
    try:
        return read_cards()
    except pynvml.NVMLError as error:
        _logger.warning("NVML cannot be asked about the GPUs: %s", error)
        return []


@dataclass(frozen=True)
class GpuChoice:
    """The GPU that a workload trains on, or would if TensorFlow found it."""

    visible: str | None = None  # CUDA_VISIBLE_DEVICES
    # Among the visible ones; None if the user's code hides them all from TensorFlow.
    index: int | None = 0
    order: str | None = None  # CUDA_DEVICE_ORDER

    @classmethod
    def first_in(cls, variables: Mapping[str, str]) -> "GpuChoice":
        return cls(variables.get("CUDA_VISIBLE_DEVICES"), order=variables.get("CUDA_DEVICE_ORDER"))

    @classmethod
    def of(cls, workload: Workload) -> "GpuChoice":
        device = workload.description.written.device or ""
        number = int(device[4:]) if device.startswith("GPU") else 0
        shown = workload.description.settings.visible_gpus
        first = cls.first_in(workload.environment.variables)
        if shown is None:
            return replace(first, index=number)
        return replace(first, index=shown[number] if shown else None)

    def read(self) -> Card | None:
        return self.among(cards())

    def among(self, found: list[Card]) -> Card | None:
        """Return the chosen card among all of the machine's, or None if it is hidden."""
        if self.index is None:
            return None
        # NVML numbers the cards by their bus, and CUDA by default from the fastest.
        if len(found) > 1:
            uuids = cuda_order.uuids(self.order)
            found = [card for uuid in uuids for card in found if card.uuid == uuid] or found
        if self.visible is not None:
            names = filter(None, map(str.strip, self.visible.split(",")))
            found = [card for name in names for card in _named(name, found)[:1]]
        return found[self.index] if self.index < len(found) else None

    def holder(self) -> str:
        return _holder(self.read())


def _holder(card: Card | None) -> str:
    """Say who, apart from our workers, holds much of its memory, and the remedy; or return ""."""
    if not (card and card.total):
        return ""
    ours = _worker_ids()
    held = card.used - sum(card.processes.get(pid, 0) for pid in ours)
    if held < _HELD_SHARE * card.total:
        return ""
    share = f"{held / 1e6:,.0f} MB of the {card.total / 1e6:,.0f} MB of the GPU ({card.name})"
    others = [pid for pid in card.processes if pid not in ours]
    largest = max(others, key=card.processes.__getitem__, default=None)
    if largest == os.getpid():
        return (
            f"This kernel holds {share}, and TensorFlow gives none back. Restart the kernel,"
            f" and {_remedy()}."
        )
    if largest and (name := _process_name(largest)):
        return (
            f"Process {largest} ({name}) holds {share}. End it; if it is another notebook, shut"
            " its kernel down."
        )
    # In a container, NVML gives the host's process ids.
    return (
        f"A process that cannot be seen from here holds {share}. If this kernel has built a"
        f" model, it is the holder: restart it, and {_remedy()}. Otherwise end other programs"
        " that use the GPU."
    )


def _named(name: str, found: list[Card]) -> list[Card]:
    """Return the cards that an entry of CUDA_VISIBLE_DEVICES may mean.

    An entry is a number, the start of a UUID, or a MIG instance.
    """
    if name.startswith("MIG-"):
        return [card for card in found if card.is_divided]
    return [
        card
        for number, card in enumerate(found)
        if name == str(number) or card.uuid.startswith(name)
    ]


def _remedy() -> str:
    if os.environ.get(memory_growth.VARIABLE) == "true":
        return "measure before you train in it"
    return (
        'run `import os; os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"` before it imports'
        " TensorFlow"
    )


def _worker_ids() -> set[int]:
    with contextlib.suppress(psutil.Error):
        if server := workers.launcher.pid:
            return {process.pid for process in psutil.Process(server).children(recursive=True)}
    return set()


def _process_name(pid: int) -> str | None:
    try:
        process = psutil.Process(pid)
        return "a Jupyter kernel" if "ipykernel" in " ".join(process.cmdline()) else process.name()
    except psutil.Error:
        return None


class GpuStatus(NamedTuple):
    """What to tell the user about a workload's GPU. A sentence is empty if it does not apply."""

    holder: str = ""  # who else holds much of its memory
    warning: str = ""  # what keeps a measurement from having it
    unused: str = ""  # why the user's own settings keep the workload off it


def status(workload: Workload) -> GpuStatus:
    """Ask NVML once, and return all that there is to say about the workload's GPU."""
    description = workload.description
    present = cards()
    card = GpuChoice.of(workload).among(present)
    holder = _holder(card)
    if description.gpus:
        unused = ""
        if is_cpu(description.written.device):
            unused = f"The GPU ({description.gpus[0]}) is unused, since your model is on the CPU."
        return GpuStatus(holder, holder, unused)
    if card:
        return GpuStatus(
            holder,
            f"This machine has a GPU ({card.name}), but TensorFlow does not find it, so the CPU is"
            " measured. It most likely lacks CUDA's libraries: pip install"
            f' "tensorflow[and-cuda]=={description.versions["tensorflow"]}", and restart the'
            " kernel.",
        )
    if not present:
        return GpuStatus()
    hider = "tf.config.set_visible_devices"
    if description.settings.visible_gpus is None:
        hider = "CUDA_VISIBLE_DEVICES"
    return GpuStatus(unused=f"The GPU ({present[0].name}) is unused, since {hider} hides it.")
