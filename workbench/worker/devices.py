"""Choose a worker's devices and strategy before TensorFlow's first operation, and read memory."""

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
from workbench.compat import memory_growth
from workbench.config import Config
from workbench.config.pins import is_cpu, is_device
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
    memory_growth.allow()
    gpus: list[Any] = tf.config.list_physical_devices("GPU")
    if settings.visible_gpus is not None:
        gpus = [gpus[index] for index in settings.visible_gpus]
        tf.config.set_visible_devices(gpus, "GPU")
    return gpus


def apply_globals(settings: GlobalSettings) -> None:
    keras.config.set_floatx(settings.floatx)
    keras.config.set_image_data_format(settings.image_data_format)
    keras.config.set_dtype_policy(settings.policy)
    if settings.of_keras_2:
        library = importlib.import_module("tf_keras")
        policy, floatx, data_format = settings.of_keras_2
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
    """Return the device of each replica."""
    own = config.device or written.device or ("GPU:0" if gpus else "CPU:0")
    replicas = config.replicas
    if written.strategy == "mirrored":
        replicas = replicas or written.replicas
    is_mirrored = bool(config.replicas) or written.strategy == "mirrored"
    if config.strategy:
        is_mirrored = config.strategy == "mirrored"
    if not is_mirrored or replicas == 1:
        return [own]
    if gpus > 1 and not is_cpu(own):
        return [f"GPU:{index}" for index in range(replicas or gpus)]
    return [f"CPU:{index}" for index in range(replicas or 2)]


def task_device(config: Config, written: Config, hosts: Hosts, is_local: bool, gpus: int) -> str:
    """Return the device of one task of a cluster.

    A local cluster takes the GPUs only if there is one for each task.
    """
    if config.device or hosts.servers or is_cpu(written.device):
        return config.device or "CPU:0"
    if is_local:
        return f"GPU:{hosts.rank}" if gpus >= len(hosts.addresses) else "CPU:0"
    return f"GPU:{hosts.local_rank % gpus}" if gpus else "CPU:0"


class Devices:
    """Configures TensorFlow's runtime, and knows afterwards where the model trains."""

    def __init__(
        self, config: Config, description: Description, readback: Readback, cluster: Cluster | None
    ) -> None:
        self._config = config
        self._readback = readback
        self._cluster = cluster
        self._mirrored_as_written = description.written.strategy == "mirrored"
        gpus = choose_gpus(description.settings)
        if cluster:
            self.names = [
                task_device(config, description.written, cluster.hosts, cluster.is_local, len(gpus))
            ]
            if gpus and cluster.hosts.servers and not (cluster.is_local or config.device):
                readback.cautions.append(
                    "Under parameter_server every task computes on its CPU, and not on its GPU."
                )
        else:
            self.names = replica_devices(config, description.written, len(gpus))
        is_distributed = cluster or len(self.names) > 1
        self._pins = None if is_distributed else config.pins
        self.keeps_placement = description.is_spread
        if description.is_spread and (is_distributed or config.device or self._pins):
            self.keeps_placement = False
            readback.notes.append(
                "Your code puts variables on several devices. This setting places them anew."
            )
        if not (self._pins or self.keeps_placement):
            gpus = [gpus[int(name[4:])] for name in self.names if not is_cpu(name)]
        tf.config.set_visible_devices(gpus, "GPU")
        # TensorFlow numbers the GPUs anew once the others are hidden.
        self._gpus = [f"GPU:{index}" for index in range(len(gpus))]
        self._divide_cpu()
        self._note_what_is_ignored()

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
        numbers = [int(place[4:]) for place in places if is_device(place) and is_cpu(place)]
        parts = 1 + max(numbers, default=0)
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
        config = self._config
        ignored = self._readback.ignored
        replicas = self._cluster.replication.replicas if self._cluster else len(self.names)
        if config.pins and not self._pins:
            ignored["pins"] = "each replica of a strategy holds the whole model"
        if config.device and len(self.names) > 1 and (self._gpus or config.device != "CPU:0"):
            ignored["device"] = "the mirrored strategy chooses its devices"
        if config.replicas and config.replicas != replicas:
            ignored["replicas"] = "the single strategy has one replica"
            if self._cluster:
                ignored["replicas"] = f"the cluster has {replicas} workers"
        if config.strategy == "mirrored" and replicas == 1:
            ignored["strategy"] = "one replica has nothing to mirror"
        for name in ("redundancy", "coding"):
            if getattr(config, name) and config.strategy != "coded":
                ignored[name] = "only the coded strategy has it"

    def synchronise(self) -> None:
        """Wait for the steps that were launched: a GPU runs them after Python has gone on."""
        # sync_devices fails in a cluster; a new result waits for earlier work.
        if self._gpus and self._cluster:
            with tf.device(self._gpus[0]):
                (tf.zeros([]) + 1).numpy()
        elif self._gpus:
            tf.test.experimental.sync_devices()

    def peak_host_memory(self) -> int:
        """Return the peak of this process, its helpers, and the other tasks of a local cluster."""
        helpers = sum(self._of_helpers(lambda helper: helper.memory_full_info().uss))
        peers = self._cluster.peers if self._cluster else []
        return int(helpers) + peak_host_memory() + sum(map(peak_host_memory, peers))

    def cpu_seconds(self) -> float:
        peers = map(psutil.Process, self._cluster.peers if self._cluster else [])
        helpers = sum(self._of_helpers(lambda helper: sum(helper.cpu_times()[:2])))
        return sum(os.times()[:4]) + helpers + sum(sum(peer.cpu_times()[:2]) for peer in peers)

    def _of_helpers(self, read: Callable[[psutil.Process], float]) -> Iterator[float]:
        """Yield a figure of each process that prepares the data."""
        if self._config.processes and not self._cluster:
            for helper in psutil.Process().children():
                with contextlib.suppress(psutil.NoSuchProcess):  # a PyDataset's end with each epoch
                    yield read(helper)

    def peak_device_memory(self) -> int | None:
        """Return the peak of the fullest GPU, since a limit holds for each."""
        peaks = [tf.config.experimental.get_memory_info(gpu)["peak"] for gpu in self._gpus]
        return max(peaks, default=None)

    def reset_device_peak(self) -> None:
        for gpu in self._gpus:
            tf.config.experimental.reset_memory_stats(gpu)


def reset_host_peak() -> None:
    with contextlib.suppress(OSError):  # only Linux can
        Path("/proc/self/clear_refs").write_text("5")


def peak_host_memory(pid: int | None = None) -> int:
    """Return the high-water mark of a process, by default this one.

    Memory sampled between steps misses the activations, and ranks batch sizes wrongly.
    """
    if sys.platform == "linux":
        status = Path(f"/proc/{pid or 'self'}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    if pid:
        return psutil.Process(pid).memory_info().rss
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
