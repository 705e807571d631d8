"""The ways to sum gradients over workers, and the bytes that each moves. See docs/clusters.md."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from workbench.config.replication import coded_redundancy
from workbench.errors import BadValueError

Name = Literal["all_reduce", "sync_server", "async_server", "presummed", "coded", "tolerant"]
# On a shared medium one packet travels at a time, to many or to one. On a switch each worker has a
# link of its own.
Medium = Literal["multicast", "unicast", "switched"]
NAMES: tuple[Name, ...] = get_args(Name)
MEDIA: tuple[Medium, ...] = get_args(Medium)
WITH_SERVER = ("sync_server", "async_server", "tolerant")
DISAGREE_CODE = "workbench:gradients-disagree"  # an assertion in a graph can only raise text
DISAGREE = (
    "Two workers computed different gradients for the same shard, so coded packets cannot be"
    " decoded. Give every host the same data, keep randomness within Keras or TensorFlow, and use"
    " coding=additive; or use multi_worker."
)


@dataclass(frozen=True)
class Scheme:
    name: Name
    workers: int
    redundancy: int = 1  # the shards that each worker computes

    @classmethod
    def of(cls, name: Name, workers: int, redundancy: int | None = None) -> "Scheme":
        """Return the scheme with `redundancy`, or else the smallest that helps.

        Raises ValueError if it is impossible.
        """
        if name not in {"presummed", "coded", "tolerant"}:
            return cls(name, workers)
        if name == "tolerant":
            team_sizes = (size for size in range(2, workers + 1) if workers % size == 0)
            redundancy = redundancy or min(team_sizes, default=2)
            if workers % redundancy:
                raise BadValueError(f"{workers} workers cannot form teams of {redundancy}.")
        elif name == "coded" or not redundancy:
            # By default presummed gets coded's redundancy, to compare fairly.
            redundancy = coded_redundancy(workers, redundancy)
        elif redundancy > workers:
            raise BadValueError(
                f"{workers} workers have too few shards for a redundancy of {redundancy}."
            )
        return cls(name, workers, redundancy)

    def shards(self, worker: int) -> list[int]:
        """Return the shards that a worker computes. The last is its own, for the metrics."""
        r = self.redundancy
        if self.name not in {"coded", "tolerant"}:
            return [(worker + step) % self.workers for step in reversed(range(r))]
        # A coded worker computes all shards of its group but the one with its own number.
        group = r + 1 if self.name == "coded" else r
        first = worker - worker % group
        return [first + (worker + step) % group for step in range(1, r + 1)]

    def load(self, medium: Medium) -> float:
        """Return a step's bytes on the medium, or on a switch's busiest link, in gradients."""
        workers = self.workers
        r = self.redundancy
        sums = math.ceil(workers / r)
        multicast, unicast = {
            "all_reduce": (2 * (workers - 1), 2 * (workers - 1)),
            "sync_server": (workers + 1, 2 * workers),
            "async_server": (2 * workers, 2 * workers),  # each worker reads different weights
            "presummed": (sums, sums + workers - 2),
            "coded": (workers / r, workers + 2 * workers / (r + 1) - 2),
            "tolerant": (workers + 1, 2 * workers),
        }[self.name]
        if medium == "switched":
            return unicast if self.name in WITH_SERVER else unicast / workers
        return multicast if medium == "multicast" else unicast

    @property
    def packets(self) -> float:
        """How many packets a step moves from one process to another."""
        workers = self.workers
        r = self.redundancy
        if self.name in WITH_SERVER:
            return 2 * workers
        gather = workers * (workers - 1)
        if self.name == "coded":
            checksums = 2 * gather if r > 1 else 0
            return workers * (r + workers / (r + 1) - 1) + gather + checksums
        if self.name == "all_reduce":
            return 2 * gather
        return workers * (math.ceil(workers / r) - 1) + gather
