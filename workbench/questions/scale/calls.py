"""What the kernel and the workers of `scale` say to each other."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench.config.schemes import Scheme
from workbench.protocol.entry_point import EntryPoint
from workbench.protocol.messages import Readback, Turn
from workbench.questions.scale.record import Costs


@dataclass(frozen=True)
class TurnRequest:
    """One turn of `scale`: a number of rounds of a scheme over a link."""

    scheme: Scheme
    rounds: int
    link_mbps: float | None = None
    multicast: bool = True
    straggler: float = 0.0  # seconds by which the last worker is late in each step
    from_start: bool = False  # start again from the initial weights and the first batch
    evaluate: bool = False
    weights: bool = False  # send the trained weights back


@dataclass(frozen=True)
class TurnResult:
    turn: Turn
    rounds: int
    compute: float  # seconds of a round in which the first worker computed gradients
    update: float  # seconds of a round in which the optimizer ran
    multicast_bytes: float  # for a round, as counted by the senders
    unicast_bytes: float
    wire_bytes: float | None  # as the private network carried them
    staleness: float | None
    logs: dict[str, float] | None = None
    weights: list[Any] | None = None


class ClusterReady(NamedTuple):
    costs: Costs  # without the model's times, which the turns measure
    readback: Readback


class StartCluster(EntryPoint[ClusterReady | TurnResult, TurnRequest]):
    """Start a local cluster, which then answers each TurnRequest with a TurnResult."""

    workers: int
    held: int  # the most batches that each task keeps in memory
    exact: bool = False  # code packets by XOR
