"""`Scaling`: the schemes of distribution, measured alike and projected to larger clusters."""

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
    """One scheme on one number of replicas.

    Seconds and bytes are for a step, in which each replica takes a batch.
    """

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
        if self.step is None or self.compute is None:
            return None
        return max(0.0, self.step - self.compute)


@dataclass(frozen=True, kw_only=True)
class Costs:
    """What one replica measured alone, and what a packet costs between two processes.

    Predictions use only these.
    """

    batch_size: int
    gradient_seconds: float
    update_seconds: float
    gradient_bytes: int
    latency: float = 0.0  # seconds for a packet of no size
    loopback_speed: float | None = None  # bytes a second

    def step(
        self,
        scheme: Scheme,
        mbps: float | None,
        medium: Medium,
        crowding: float = 1,
        straggler: float = 0,
    ) -> float:
        """Return the predicted seconds of a step.

        `crowding` is the factor by which shared cores slow the compute.
        """
        workers = scheme.workers
        compute = scheme.redundancy * self.gradient_seconds * crowding
        sending = scheme.load(medium) * self.gradient_bytes / (mbps * 1e6 / 8) if mbps else 0.0
        if scheme.name not in schemes.WITH_SERVER:
            return compute + self.update_seconds * crowding + sending + straggler
        # Workers, link and server overlap, so the slowest sets the pace.
        if scheme.name == "async_server":
            cycle = compute + self.update_seconds + sending / workers
            rate = (workers - 1) / cycle + 1 / (cycle + straggler)
            return max(workers / rate, sending, workers * self.update_seconds)
        # Within a team, another worker answers for the straggler.
        waiting = straggler if scheme.redundancy == 1 else 0
        return compute + self.update_seconds + sending + waiting

    def on_loopback(self, scheme: Scheme) -> float:
        """Return the seconds that this machine's cores spend on moving a step's packets."""
        if scheme.workers == 1 or not self.loopback_speed:
            return 0.0
        return (
            scheme.packets * self.latency
            + scheme.load("unicast") * self.gradient_bytes / self.loopback_speed
        )


@dataclass(frozen=True, kw_only=True)
class Scaling(Answer):
    """What `Workbench.scale` measured: each scheme of distribution at each number of replicas.

    Attributes:
        kind: Always `"scaling"`.
        link_mbps: The emulated link's speed in Mbit/s, or None for plain loopback.
        multicast: Whether one packet on the emulated link can reach several workers.
        straggler: Seconds by which one replica was late in each step.
        redundancy: The number of shards for each worker that was asked for, or None for each
            scheme's default.
        threads: The threads of each replica.
        points: One `ScalePoint` for each `scheme` and number of `replicas`, with its `throughput`
            in examples/s, its `speedup` over one replica, its `step` in seconds and its
            `bytes_per_step`.
        costs: One replica's times in seconds and the gradient's size in bytes, which `predict`
            uses. None if nothing was measured.
        status, message: `"ok"`, or else how it ended, with the cause and the remedy.
        notes, warnings: Sentences to read before trusting the numbers.
        details: The worker's traceback and log after a failure. Not saved.

    Example:
        ```python
        scaling = bench.scale(replicas=[1, 2], schemes=["all_reduce"])
        for point in scaling.points:
            print(point.replicas, point.throughput, point.speedup)
        ```
    """

    kind: Literal["scaling"] = field(default="scaling", repr=False)
    link_mbps: float | None = None
    multicast: bool = True
    straggler: float = 0.0
    redundancy: int | None = None
    threads: int = 1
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
        """Predict the throughput of a cluster whose machines are as fast as one replica was here.

        Args:
            scheme: `"all_reduce"`, `"sync_server"`, `"async_server"`, `"presummed"`, `"coded"` or
                `"tolerant"`.
            replicas: The number of workers.
            link_mbps: The link's speed in Mbit/s.
            medium: `"switched"` gives each worker a link of its own. On `"multicast"` or
                `"unicast"`, all share one link. Defaults to `"switched"`.
            redundancy: The shards that each worker computes under `"presummed"`, `"coded"` and
                `"tolerant"`. Defaults to None, the least that is of use.

        Returns:
            Examples/s of all replicas together. The network's latency is left out.

        Example:
            ```python
            scaling = bench.scale(replicas=1, schemes=["all_reduce"])
            print(scaling.predict("all_reduce", 64, link_mbps=10_000))
            ```
        """
        if self.costs is None:
            raise BadValueError("Nothing was measured to predict from. Run scale again.")
        name = read_argument("scheme", read_scheme, scheme)
        chosen = Scheme.of(name, read_argument("replicas", count, replicas), redundancy)
        shared = read_argument("medium", one_of(dict.fromkeys(schemes.MEDIA, ())), medium)
        step = self.costs.step(chosen, read_argument("link_mbps", positive, link_mbps), shared)  # type: ignore[arg-type]
        return chosen.workers * self.costs.batch_size / step


def read_scheme(value: object) -> Name:
    aliases = {
        "all_reduce": ("allreduce", "ring"),
        "presummed": ("pre_summed",),
        "sync_server": ("sync",),
        "async_server": ("async",),
    }
    return one_of({name: aliases.get(name, ()) for name in schemes.NAMES})(value)  # type: ignore[return-value]
