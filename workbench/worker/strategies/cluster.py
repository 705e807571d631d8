"""Become one task of a real cluster, or of a local one that is forked from this worker."""

import contextlib
import os
import random
import socket
import threading
from dataclasses import dataclass
from typing import Any, NoReturn

import tensorflow as tf

from workbench.compat import memory_growth
from workbench.config.replication import Replication, replication
from workbench.errors import WorkloadError
from workbench.protocol.calls import ReadSlurmHosts
from workbench.protocol.hosts import Hosts
from workbench.protocol.job import Job
from workbench.protocol.messages import Failure
from workbench.worker.strategies import isolation
from workbench.worker.strategies.rendezvous import Rendezvous

_OPEN_PORT = (
    "The environment names a cluster, in which this task would listen at {address}. TensorFlow's"
    " server asks for no password, so anyone who can reach that port can run code as you. If a"
    " firewall admits only the cluster's hosts, call bench.allow_open_cluster() or pass"
    " --allow-open-cluster, in every task."
)


@dataclass(frozen=True)
class Cluster:
    replication: Replication
    hosts: Hosts
    rendezvous: Rendezvous
    is_local: bool
    peers: list[int]  # the process ids of the other tasks, for the chief of a local cluster

    def resolver(self) -> Any:
        addresses = list(self.hosts.addresses)
        own = addresses[self.hosts.rank]
        jobs = {"worker": addresses}
        if servers := self.hosts.servers:
            jobs = {
                "chief": addresses[:1],
                "worker": addresses[1:-servers],
                "ps": addresses[-servers:],
            }
        role = next(role for role in jobs if own in jobs[role])
        return tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec(jobs),
            task_type=role,
            task_id=jobs[role].index(own),
            rpc_layer="grpc",
        )


def join(job: Job[Any, Any], hosts: Hosts | None = None) -> Cluster | None:
    """Join the cluster that the job's Config asks for, if any, before TensorFlow's first operation.

    Under a synchronous strategy it returns in every task, and all run the same code. Only the
    chief's messages count.
    """
    layout = replication(job.config, hosts.workers if hosts else None)
    if layout is None:
        return None
    if hosts:
        if not job.workload.open_cluster:
            raise WorkloadError(_OPEN_PORT.format(address=hosts.addresses[hosts.rank]))
        return _assemble(job, layout, hosts, is_local=False, peers=[])
    if layout.strategy == "parameter_server":
        # The workers, a chief and a server.
        return start_local(job, layout, layout.replicas + 2, servers=1)
    return start_local(job, layout, layout.replicas)


def start_local(job: Job[Any, Any], layout: Replication, tasks: int, servers: int = 0) -> Cluster:
    if not job.workload.open_cluster:
        isolation.enter_private_network()
    os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112 - gRPC's own spelling
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(tasks)
        ]
        addresses = tuple(f"127.0.0.1:{each.getsockname()[1]}" for each in sockets)
    peers = []
    random_state = random.getstate()
    for rank in range(1, tasks):
        # The tasks stay in this process group, so they pause and end with this worker.
        pid = os.fork()
        if pid == 0:
            isolation.end_with_parent()
            # A fork seeds anew, and `build_data` must shuffle alike in every task.
            random.setstate(random_state)
            return _assemble(job, layout, Hosts(addresses, servers, rank), is_local=True, peers=[])
        peers.append(pid)
    return _assemble(job, layout, Hosts(addresses, servers, 0), is_local=True, peers=peers)


def _assemble(
    job: Job[Any, Any], layout: Replication, hosts: Hosts, is_local: bool, peers: list[int]
) -> Cluster:
    job.is_follower = hosts.rank > 0
    cluster = Cluster(layout, hosts, Rendezvous(hosts, repr(job.config)), is_local, peers)

    def on_end(lost: int | None) -> NoReturn:
        if lost is not None:
            job.report_end(
                Failure("failed", f"The cluster lost {hosts.name(lost)}. Run it again.", lost=True)
            )
        elif not is_local:
            job.report_end(None)
        os._exit(0)

    cluster.rendezvous.watch(on_end)
    if hosts.servers and hosts.rank:
        _serve(cluster)
    return cluster


def _serve(cluster: Cluster) -> None:
    """Run what the coordinator sends. The process exits when its connection to the chief ends."""
    resolver = cluster.resolver()
    memory_growth.allow()
    os.environ["GRPC_FAIL_FAST"] = "use_caller"
    _server = tf.distribute.Server(
        resolver.cluster_spec(), resolver.task_type, resolver.task_id, "grpc"
    )
    threading.Event().wait()


@ReadSlurmHosts.handler
def slurm_hosts(_: Job[Hosts], call: ReadSlurmHosts) -> Hosts:
    os.environ.update(call.variables)
    try:
        # The resolver lists only tasks that get a GPU, so claim one for each. Slurm decides which
        # GPUs a task sees.
        resolver = tf.distribute.cluster_resolver.SlurmClusterResolver(
            gpus_per_node=int(call.variables["SLURM_STEP_NUM_TASKS"]),
            gpus_per_task=1,
            auto_set_gpu=False,
        )
        addresses = resolver.cluster_spec().job_tasks("worker")
        return Hosts(tuple(addresses), servers=0, rank=resolver.task_id)
    except (RuntimeError, ValueError, KeyError, IndexError) as error:
        raise WorkloadError(str(error).partition(". ")[0]) from error
