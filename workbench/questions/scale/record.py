"""`Scaling`: the schemes of distribution, measured like with like and projected to larger clusters."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.config import schemes
from workbench.config.schemes import Medium, Name, Scheme
from workbench.config.values import count, one_of, positive, read_argument
from workbench.errors import BadValueError
from workbench.results.answer import Answer
from workbench.results.base import MayFail
from workbench.results.trial import Status


@dataclass(frozen=True, kw_only=True)
class ScalePoint(MayFail):
    """One scheme on one number of replicas. Seconds and bytes are for a step, in which each replica takes a batch."""

    scheme: Name
    replicas: int
    redundancy: int = 1
    status: Status = "ok"
    message: str = ""
    throughput: float | None = None  # examples/s
    speedup: float | None = None  # over one replica
    interval: tuple[float, float] | None = None
    step: float | None = None
    compute: float | None = None  # gradients and the update
    bytes_per_step: float | None = None  # counted by the senders, for the medium
    wire_bytes: float | None = None  # as loopback carried them, which has no multicast
    staleness: float | None = None
    predicted_step: float | None = None

    @property
    def efficiency(self) -> float | None:
        return self.speedup and self.speedup / self.replicas

    @property
    def communication(self) -> float | None:
        """The rest of the step: sending, coding, and waiting for others."""
        return None if self.step is None or self.compute is None else max(0.0, self.step - self.compute)


@dataclass(frozen=True, kw_only=True)
class Costs:
    """What one replica measured alone, and what a packet costs between two processes. Predictions use only these."""

    batch_size: int
    gradient_seconds: float
    update_seconds: float
    gradient_bytes: int
    latency: float = 0.0  # seconds for a packet of no size
    loopback_speed: float | None = None  # bytes a second

    def step(
        self, scheme: Scheme, mbps: float | None, medium: Medium, crowding: float = 1, straggler: float = 0
    ) -> float:
        """The predicted seconds of a step. `crowding` is the number of replicas for each core's worth of one."""
        workers, compute = scheme.workers, scheme.redundancy * self.gradient_seconds
        sending = scheme.load(medium) * self.gradient_bytes / (mbps * 1e6 / 8) if mbps else 0.0
        if scheme.name not in schemes.WITH_SERVER:
            return (compute + self.update_seconds) * crowding + sending + straggler
        if scheme.name == "async_server":  # all overlap, so the scarcest of workers, link and server sets the pace
            cycle = compute * crowding + self.update_seconds + sending / workers
            rate = (workers - 1) / cycle + 1 / (cycle + straggler)
            return max(workers / rate, sending, workers * self.update_seconds)
        return compute * crowding + self.update_seconds + sending + straggler * (scheme.redundancy == 1)

    def on_loopback(self, scheme: Scheme) -> float:
        """What it costs the same cores to really move a step's packets."""
        if scheme.workers == 1 or not self.loopback_speed:
            return 0.0
        return scheme.packets * self.latency + scheme.load("unicast") * self.gradient_bytes / self.loopback_speed


@dataclass(frozen=True, kw_only=True)
class Scaling(Answer):
    kind: Literal["scaling"] = field(default="scaling", repr=False)
    link_mbps: float | None = None  # emulated; None for loopback as it is
    multicast: bool = True
    straggler: float = 0.0  # seconds
    redundancy: int | None = None  # as asked
    threads: int = 1  # of each replica
    points: list[ScalePoint] = field(default_factory=list)
    costs: Costs | None = None

    def predict(
        self,
        scheme: str,
        replicas: int,
        link_mbps: float,
        medium: str = "switched",
        redundancy: int | None = None,
    ) -> float:
        """The predicted examples/s of replicas that each have a machine like this one's share."""
        if self.costs is None:
            raise BadValueError("Nothing was measured to predict from. Run scale again.")
        name = read_argument("scheme", read_scheme, scheme)
        chosen = Scheme.of(name, read_argument("replicas", count, replicas), redundancy)
        shared = read_argument("medium", one_of(dict.fromkeys(schemes.MEDIA, ())), medium)
        step = self.costs.step(chosen, read_argument("link_mbps", positive, link_mbps), shared)  # type: ignore[arg-type]
        return chosen.workers * self.costs.batch_size / step


def read_scheme(value: object) -> Name:
    others = {
        "all_reduce": ("allreduce", "ring"),
        "presummed": ("pre_summed",),
        "sync_server": ("sync",),
        "async_server": ("async",),
    }
    return one_of({name: others.get(name, ()) for name in schemes.NAMES})(value)  # type: ignore[return-value]
