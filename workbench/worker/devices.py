"""Choose this process's devices and its strategy, before TensorFlow's first operation, and read their memory."""

import contextlib
import importlib
import os
import resource
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import absl.flags
import keras
import psutil
import tensorflow as tf

from workbench.capture import flags
from workbench.capture.workload import Description, GlobalSettings
from workbench.config import Config
from workbench.config.pins import is_device
from workbench.protocol.hosts import Hosts
from workbench.protocol.messages import Readback
from workbench.runner.container import core_count
from workbench.worker.strategies.base import Strategy
from workbench.worker.strategies.cluster import Cluster
from workbench.worker.strategies.mirrored import Mirrored
from workbench.worker.strategies.parameter_server import ParameterServer
from workbench.worker.strategies.pins import Pinned
from workbench.worker.strategies.synchronous import Synchronous


def choose_gpus(settings: GlobalSettings) -> list[Any]:
    """Hide the GPUs that the user's code hides, and return the others.

    Only what is used of them is taken.
    """
    allow_memory_growth()
    gpus: list[Any] = tf.config.list_physical_devices("GPU")
    if settings.visible_gpus is not None:
        gpus = [gpus[index] for index in settings.visible_gpus]
        tf.config.set_visible_devices(gpus, "GPU")
    return gpus


def allow_memory_growth() -> None:
    # By variable, not by set_memory_growth, so that a script can still configure its devices
    # itself.
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"


def apply_globals(settings: GlobalSettings) -> None:
    keras.config.set_floatx(settings.floatx)
    keras.config.set_image_data_format(settings.image_data_format)
    keras.config.set_dtype_policy(settings.policy)
    if settings.of_keras_2:
        library, (policy, floatx, data_format) = (
            importlib.import_module("tf_keras"),
            settings.of_keras_2,
        )
        library.backend.set_floatx(floatx)
        library.backend.set_image_data_format(data_format)
        library.mixed_precision.set_global_policy(policy)
    tf.config.run_functions_eagerly(settings.eager)
    tf.config.experimental.enable_tensor_float_32_execution(settings.tensor_float_32)
    if settings.flags:
        flags.restored(settings.flags, absl.flags.FLAGS)
    if settings.seed is not None:
        tf.random.set_seed(settings.seed)
    if settings.deterministic:
        tf.config.experimental.enable_op_determinism()


def replica_devices(config: Config, written: Config, gpus: int) -> list[str]:
    """The device of each replica."""
    many = config.replicas > 1 if config.replicas else written.strategy == "mirrored"
    own = config.device or written.device or ("GPU:0" if gpus else "CPU:0")
    if not (config.strategy == "mirrored" if config.strategy else many):
        return [own]
    on_gpus = gpus > 1 and not own.startswith("CPU")
    replicas = config.replicas or (written.replicas if written.strategy == "mirrored" else None)
    if replicas == 1:
        return [own]
    return [
        f"{'GPU' if on_gpus else 'CPU'}:{index}"
        for index in range(replicas or (gpus if on_gpus else 2))
    ]


def task_device(config: Config, written: Config, hosts: Hosts, is_local: bool, gpus: int) -> str:
    """The device of one task of a cluster.

    A local one takes the GPUs only if there is one for each task.
    """
    if config.device or hosts.servers or (written.device or "").startswith("CPU"):
        return config.device or "CPU:0"
    if is_local:
        return f"GPU:{hosts.rank}" if gpus >= len(hosts.addresses) else "CPU:0"
    return f"GPU:{hosts.local_rank % gpus}" if gpus else "CPU:0"


class Devices:
    """Configures TensorFlow's runtime, and knows afterwards where the model trains."""

    def __init__(
        self, config: Config, description: Description, readback: Readback, cluster: Cluster | None
    ) -> None:
        self._config, self._readback, self._cluster = config, readback, cluster
        gpus = choose_gpus(description.settings)
        if cluster:
            self.names = [
                task_device(config, description.written, cluster.hosts, cluster.is_local, len(gpus))
            ]
        else:
            self.names = replica_devices(config, description.written, len(gpus))
        self._pins = config.pins if not cluster and len(self.names) == 1 else None
        is_placed_by_knobs = bool(cluster or config.device or self._pins or len(self.names) > 1)
        self.keeps_placement = description.is_spread and not is_placed_by_knobs
        if description.is_spread and is_placed_by_knobs:
            readback.notes.append(
                "Your code puts variables on several devices. This setting places them anew."
            )
        own = [gpus[int(name[4:])] for name in self.names if name.startswith("GPU")]
        used = gpus if self._pins or self.keeps_placement else own
        if (
            gpus
            and cluster
            and not cluster.is_local
            and cluster.hosts.servers
            and not config.device
        ):
            readback.cautions.append(
                "Under parameter_server every task computes on its CPU, and not on its GPU."
            )
        tf.config.set_visible_devices(used, "GPU")
        # As they are numbered once others are hidden.
        self._gpus = [f"GPU:{index}" for index in range(len(used))]
        self._divide_cpu()
        self._note_what_is_ignored()
        self._mirrored_as_written = description.written.strategy == "mirrored"

    def strategy(self) -> Strategy:
        if self._cluster and self._cluster.replication.strategy == "parameter_server":
            return ParameterServer(self._cluster)
        if self._cluster:
            return Synchronous(self._cluster, self._config.coding == "xor")
        if len(self.names) > 1:
            return Mirrored(self._gpus or self.names, self._mirrored_as_written)
        return Pinned(self._pins, self.names[0]) if self._pins else Strategy()

    def _divide_cpu(self) -> None:
        places = [*self.names, *(self._pins or {}).values()]
        parts = 1 + max(
            (int(place[4:]) for place in places if is_device(place) and "CPU" in place), default=0
        )
        if parts > 1:
            cpu = tf.config.list_physical_devices("CPU")[0]
            tf.config.set_logical_device_configuration(
                cpu, [tf.config.LogicalDeviceConfiguration()] * parts
            )
            what = "devices" if self._pins else "replicas"
            sharing = f"The {parts} {what} are logical CPU devices that share the same cores"
        elif self._cluster and self._cluster.is_local and not self._gpus:
            replicas = self._cluster.replication.replicas
            sharing = (
                f"The {replicas} replicas are processes that share this machine's {core_count()}"
                " cores"
            )
        else:
            return
        note = f"{sharing}: this shows the cost of distributing, not the gain of more hardware."
        self._readback.label("emulated", note)

    def _note_what_is_ignored(self) -> None:
        config, cluster = self._config, self._cluster
        replicas = cluster.replication.replicas if cluster else len(self.names)
        overrides_device = len(self.names) > 1 and (self._gpus or config.device != "CPU:0")
        why_fixed = (
            f"the cluster has {replicas} workers"
            if cluster
            else "the single strategy has one replica"
        )
        reasons = {
            "pins": not self._pins and "each replica of a strategy holds the whole model",
            "device": overrides_device and "the mirrored strategy chooses its devices",
            "replicas": config.replicas != replicas and why_fixed,
            "strategy": (
                replicas == 1
                and config.strategy == "mirrored"
                and "one replica has nothing to mirror"
            ),
            **dict.fromkeys(
                ("redundancy", "coding"),
                config.strategy != "coded" and "only the coded strategy has it",
            ),
        }
        self._readback.ignored |= {
            name: why for name, why in reasons.items() if why and getattr(config, name)
        }

    def synchronise(self) -> None:
        """Wait for the steps that were launched: a GPU runs them after Python has gone on."""
        # sync_devices fails in a cluster; a new result waits for earlier work.
        if self._gpus and self._cluster:
            with tf.device(self._gpus[0]):
                (tf.zeros([]) + 1).numpy()
        elif self._gpus:
            tf.test.experimental.sync_devices()

    def peak_host_memory(self) -> int:
        """Summed over the tasks of a local cluster."""
        helpers = sum(self._of_helpers(lambda helper: helper.memory_full_info().uss))
        return int(helpers) + sum(
            map(peak_host_memory, [None, *(self._cluster.peers if self._cluster else [])])
        )

    def cpu_seconds(self) -> float:
        peers = map(psutil.Process, self._cluster.peers if self._cluster else [])
        helpers = sum(self._of_helpers(lambda helper: sum(helper.cpu_times()[:2])))
        return sum(os.times()[:4]) + helpers + sum(sum(peer.cpu_times()[:2]) for peer in peers)

    def _of_helpers(self, read: Callable[[psutil.Process], float]) -> Iterator[float]:
        """A figure of each process that prepares the data."""
        for helper in (
            psutil.Process().children() if self._config.processes and not self._cluster else ()
        ):
            with contextlib.suppress(psutil.NoSuchProcess):  # a PyDataset's end with each epoch
                yield read(helper)

    def peak_device_memory(self) -> int | None:
        """Of the fullest GPU, since a limit holds for each."""
        return max(
            (tf.config.experimental.get_memory_info(gpu)["peak"] for gpu in self._gpus),
            default=None,
        )

    def reset_device_peak(self) -> None:
        for gpu in self._gpus:
            tf.config.experimental.reset_memory_stats(gpu)


def reset_host_peak() -> None:
    with contextlib.suppress(OSError):  # only Linux can
        Path("/proc/self/clear_refs").write_text("5")


def peak_host_memory(pid: int | None = None) -> int:
    """The high-water mark.

    Memory sampled between steps misses the activations, and ranks batch sizes wrongly.
    """
    if sys.platform == "linux":
        status = dict(
            line.split(":", 1)
            for line in Path(f"/proc/{pid or 'self'}/status").read_text().splitlines()
        )
        return int(status["VmHWM"].split()[0]) * 1024
    return (
        psutil.Process(pid).memory_info().rss
        if pid
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )
