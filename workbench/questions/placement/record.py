"""`Placement`: which device each operation went to, and what crosses between devices."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.config import Config
from workbench.results.answer import Answer
from workbench.results.trial import Trial


@dataclass(frozen=True, kw_only=True)
class DeviceLoad:
    name: str
    operations: dict[str, int]  # by type
    variables: dict[str, int]  # the bytes of each, by name
    layers: list[str]


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """A Send and its Recv, or a collective."""

    source: str
    target: str
    tensor: str
    bytes: int | None  # None where the graph does not tell the shape
    collective: str = ""  # the type of its operation


@dataclass(frozen=True, kw_only=True)
class Fallback:
    """Operations that asked for one device, and that soft placement gave another."""

    asked: str
    given: str
    operations: list[str]


@dataclass(frozen=True, kw_only=True)
class Placement(Answer):
    """What `Workbench.placement` found: what runs on each device, and what crosses between them.

    Attributes:
        devices: For each device, its `name`, its `operations` counted by type, its `variables` in
            bytes, and its `layers`.
        transfers: Each tensor that crosses in a step, largest first, with its `source`, `target`
            and `bytes`.
        bytes_per_step: The bytes of all transfers in a step, without those of unknown size.
        fallbacks: The operations that asked for one device, and that soft placement gave another.
        suggestion: A Config that splits the layers over the devices by their time, and cuts where
            little crosses. None with fewer than two devices, or too few layers whose time can be
            measured.
        suggested_shares: Each device's share of the layers' time under the suggestion, from 0 to 1.
        suggested_bytes: The bytes that cross in a step under the suggestion, read from its graphs.
        baseline: The `Trial` of the same setting on one device.
        trials: A `Trial` of the examined setting, unless that is the baseline, and then one of the
            suggestion.
        kind: "placement", its name in a results file.
        status, message: "ok", or else how the run ended, with the cause and the remedy.
        notes, warnings: What to know before trusting the numbers.
        details: The worker's traceback and log after a failure. It is never saved.

    Example:
        ```python
        placement = bench.placement(pins={"top": "CPU:1"}, devices=1)  # 1 skips the suggestion
        print([device.name for device in placement.devices], placement.bytes_per_step)
        ```
    """

    kind: Literal["placement"] = field(default="placement", repr=False)
    devices: list[DeviceLoad] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    suggestion: Config | None = None
    suggested_shares: dict[str, float] = field(default_factory=dict)
    suggested_bytes: int | None = None
    baseline: Trial | None = None
    trials: list[Trial] = field(default_factory=list)

    @property
    def bytes_per_step(self) -> int:
        return sum(transfer.bytes or 0 for transfer in self.transfers)
