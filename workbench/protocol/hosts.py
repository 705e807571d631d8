"""`Hosts`: the processes of a cluster, and which of them this one is."""

import json
import re
from dataclasses import dataclass, replace

from workbench.config.values import suggestion
from workbench.errors import BadValueError

JOIN_SECONDS = 60.0
_ROLES = ("chief", "worker", "ps", "evaluator")
_ADDRESS = r"([\w.-]+|\[[\da-fA-F:]+\]):(?P<port>\d{1,5})"
_EXAMPLE = (
    '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}'
)
_REMEDY = f"Unset it to train on this machine alone, or write it as {_EXAMPLE}"


@dataclass(frozen=True)
class Hosts:
    addresses: tuple[str, ...]  # the chief, then the other workers, then the parameter servers
    servers: int
    rank: int  # this task's index in `addresses`; past their end if it has nothing to do
    join_seconds: float = JOIN_SECONDS

    @property
    def _first_server(self) -> int:
        """The rank of the first parameter server, which is also the number of the other tasks."""
        return len(self.addresses) - self.servers

    def for_strategy(self, strategy: str | None) -> "Hosts":
        """Return the tasks that this strategy uses.

        If it needs a parameter server and has none, the last task is one.
        """
        if strategy != "parameter_server":
            return replace(self, addresses=self.addresses[: self._first_server], servers=0)
        hosts = replace(self, servers=self.servers or 1)
        if hosts.workers < 1:
            raise BadValueError(
                "parameter_server needs a chief, a worker and a parameter server, each a task of"
                f" its own, and the cluster has {self._first_server} besides"
                f" {self.servers} of type ps. Start more."
            )
        return hosts

    @property
    def workers(self) -> int:
        """The number of tasks that compute gradients.

        With parameter servers, the chief only coordinates.
        """
        return self._first_server - bool(self.servers)

    @property
    def strategy(self) -> str:
        """The strategy that the cluster was laid out for."""
        return "parameter_server" if self.servers else "multi_worker"

    @property
    def takes_part(self) -> bool:
        return self.rank < len(self.addresses)

    @property
    def local_rank(self) -> int:
        """How many earlier tasks are on this task's machine."""
        machines = [address.rpartition(":")[0] for address in self.addresses]
        return machines[: self.rank].count(machines[self.rank])

    def name(self, rank: int) -> str:
        role = "worker" if rank else "chief"
        if rank >= self._first_server:
            role = "parameter server"
        return f"the {role} at {self.addresses[rank]}"


def read_tf_config(text: str) -> Hosts | None:
    """Parse TF_CONFIG. Return None if it names no cluster, which TensorFlow accepts too."""
    try:
        config = json.loads(text.lstrip("\ufeff").strip() or "{}")
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "it is nested too deeply")
        raise _config_error(f"is not JSON ({reason})") from None
    if not isinstance(config, dict):
        raise _config_error("is not a JSON object")
    if not config.get("cluster") and not config.get("task"):
        if unknown := config.keys() - {"cluster", "task", "environment", "rpc_layer"}:
            raise _config_error(f'has "{min(unknown)}", and no "cluster"')
        return None
    cluster = _cluster(config.get("cluster"))
    task = config.get("task")
    if not isinstance(task, dict) or task.get("type") not in _ROLES:
        raise _config_error(f'has no "task" with a "type" among {", ".join(_ROLES)}')
    role = task["type"]
    addresses = tuple(address for name in _ROLES[:3] for address in cluster.get(name, []))
    servers = len(cluster.get("ps", []))
    if role == "evaluator":  # the chief validates
        return Hosts(addresses, servers, len(addresses))
    index = str(task.get("index", 0))
    own = cluster.get(role, [])
    if not index.isdecimal() or int(index) >= len(own):
        raise _config_error(
            f"makes this {role} {index}, but lists {len(own)} of that type, numbered from 0"
        )
    return Hosts(addresses, servers, addresses.index(own[int(index)]))


def _cluster(cluster: object) -> dict[str, list[str]]:
    if not isinstance(cluster, dict) or not (cluster.get("chief") or cluster.get("worker")):
        raise _config_error('has no "cluster" with a "worker" or a "chief"')
    seen = set()
    for role, addresses in cluster.items():
        if role not in _ROLES:
            raise _config_error(f"names the unknown type {role!r}", suggestion(role, _ROLES))
        if not isinstance(addresses, list) or (role == "chief" and len(addresses) > 1):
            wanted = "one address" if role == "chief" else "addresses"
            raise _config_error(f"must give {role} a list of {wanted}")
        for address in addresses:
            match = re.fullmatch(_ADDRESS, str(address))
            if not match or not 0 < int(match["port"]) < 2**16:
                raise _config_error(f"has the address {address!r}, which is not host:port")
            if address in seen:
                raise _config_error(f"lists {address} twice, and each task needs a port of its own")
            seen.add(address)
    return cluster


def _config_error(problem: str, hint: str = "") -> ValueError:
    return BadValueError(f"TF_CONFIG {problem}.{hint} {_REMEDY}")
