"""The knobs that belong to a process: threads, allocator, device and strategy. They precede the first operation."""

import os
import resource
import sys
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from workbench.capture.describe import POOLED_ALLOCATOR
from workbench.capture.workload import Description, Globals
from workbench.config import Config
from workbench.records.messages import Readback


def allow_memory_growth() -> None:
    # By variable, not by set_memory_growth, so that a script can still configure its devices itself.
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"


def apply_globals(settings: Globals) -> None:
    keras.config.set_floatx(settings.floatx)
    keras.config.set_image_data_format(settings.image_data_format)
    keras.config.set_dtype_policy(settings.policy)
    tf.config.run_functions_eagerly(settings.eager)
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
    on_gpus = gpus > 1 and config.device != "CPU:0"
    replicas = config.replicas or (written.replicas if written.strategy == "mirrored" else None)
    if replicas == 1:
        return [own]
    return [f"{'GPU' if on_gpus else 'CPU'}:{index}" for index in range(replicas or (gpus if on_gpus else 2))]


class Devices:
    """Configures TensorFlow's runtime, and knows afterwards where the model trains."""

    def __init__(self, config: Config, description: Description, readback: Readback) -> None:
        allow_memory_growth()
        if config.allocator:
            os.environ[POOLED_ALLOCATOR] = str(config.allocator == "pooled").lower()
        within, between = (config.threads,) * 2 if config.threads else description.settings.threads
        tf.config.threading.set_intra_op_parallelism_threads(within)
        tf.config.threading.set_inter_op_parallelism_threads(between)

        gpus = tf.config.list_physical_devices("GPU")
        self.names = replica_devices(config, description.written, len(gpus))
        used = [gpus[int(name[4:])] for name in self.names if name.startswith("GPU")]
        tf.config.set_visible_devices(used, "GPU")
        self._gpus = [f"GPU:{index}" for index in range(len(used))]  # as they are numbered once others are hidden

        replicas = len(self.names)
        if replicas > 1 and not used:
            cpu = tf.config.list_physical_devices("CPU")[0]
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * replicas)
            readback.label(
                "emulated",
                f"The {replicas} replicas are logical CPU devices that share the same cores: "
                "this shows the cost of the strategy, not the gain of more hardware.",
            )
        if replicas > 1 and config.device and (used or config.device != "CPU:0"):
            readback.ignored["device"] = "the mirrored strategy chooses its devices"
        if replicas == 1 and (config.replicas or 1) > 1:
            readback.ignored["replicas"] = "the single strategy has one replica"
        if replicas == 1 and config.strategy == "mirrored":
            readback.ignored["strategy"] = "one replica has nothing to mirror"
        self._pooled = _counts_small_tensors()  # now, while nothing else allocates
        self.strategy: Any = (
            tf.distribute.MirroredStrategy(self._gpus or self.names) if replicas > 1 else tf.distribute.get_strategy()
        )

    def synchronise(self) -> None:
        """Wait for the steps that were launched: a GPU runs them after Python has gone on."""
        if self._gpus:
            tf.test.experimental.sync_devices()

    def peak_device_memory(self) -> int | None:
        return sum(tf.config.experimental.get_memory_info(gpu)["peak"] for gpu in self._gpus) if self._gpus else None

    def settings(self) -> dict[str, Any]:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return {
            "allocator": "pooled" if self._pooled else "system",
            "threads": tf.config.threading.get_intra_op_parallelism_threads() or cores,
            "device": self.names[0] if len(self.names) == 1 else None,
        }


def _counts_small_tensors() -> bool:
    """Only the pool does. The system's allocator keeps no statistics, and oneDNN's counts large tensors alone."""
    try:
        with tf.device("CPU:0"):
            before = tf.config.experimental.get_memory_info("CPU:0")["current"]
            _held = [tf.range(3) for _ in range(8)]
            return bool(tf.config.experimental.get_memory_info("CPU:0")["current"] > before)
    except ValueError:
        return False


def peak_host_memory() -> int:
    """The high-water mark. Memory sampled between steps misses the activations, and ranks batch sizes wrongly."""
    if sys.platform == "linux":
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return int(status["VmHWM"].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
