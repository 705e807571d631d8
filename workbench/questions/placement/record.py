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
    variables: dict[str, int]  # name -> bytes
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
    kind: Literal["placement"] = field(default="placement", repr=False)
    devices: list[DeviceLoad] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    suggestion: Config | None = None  # a split that balances the layers' time and cuts where little crosses
    suggested_shares: dict[str, float] = field(default_factory=dict)  # of the layers' time, for each device
    suggested_bytes: int | None = None  # that cross in a step, read from its graphs
    baseline: Trial | None = None  # the same setting on one device
    trials: list[Trial] = field(default_factory=list)  # this setting, unless it is that; then the suggestion

    @property
    def bytes_per_step(self) -> int:
        return sum(transfer.bytes or 0 for transfer in self.transfers)
