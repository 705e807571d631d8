"""The `allocator` knob: whether tensors on the CPU come from the system or from TensorFlow's pool."""

import os
from typing import Any

import tensorflow as tf

from workbench.capture.workload import GlobalSettings
from workbench.compat.interfaces import ModelLike
from workbench.config import Config
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase, confirm
from workbench.worker.restored import Restored

_VARIABLE = "TF_CPU_ALLOCATOR_USE_BFC"


class Allocator(KnobHandler):
    names, phase = ("allocator",), Phase.PROCESS

    def read(self, model: ModelLike, arguments: Arguments) -> dict[str, Any]:
        return {
            "allocator": (
                "pooled" if os.environ.get(_VARIABLE, "").lower() in {"1", "true"} else "system"
            )
        }

    def configure_process(self, config: Config, own: GlobalSettings) -> None:
        if config.allocator:
            os.environ[_VARIABLE] = str(config.allocator == "pooled").lower()

    def observe_process(self) -> None:
        self._is_pooled = _counts_small_tensors()  # measured here, while nothing else allocates

    def read_back(self, target: Restored) -> dict[str, Any]:
        return confirm(target, "allocator", "pooled" if self._is_pooled else "system")

    def write(self, edits: Edits, target: Restored) -> None:
        program, value = edits.program, str(edits.config.allocator == "pooled").lower()
        program.first_of_all(
            f'{program.module("os", program.top)}.environ["{_VARIABLE}"] = "{value}"'
        )


def _counts_small_tensors() -> bool:
    """True only for the pool: the system's allocator keeps no statistics, and oneDNN's counts only large tensors."""
    try:
        with tf.device("CPU:0"):
            before = tf.config.experimental.get_memory_info("CPU:0")["current"]
            _held = [tf.range(3) for _ in range(8)]
            return bool(tf.config.experimental.get_memory_info("CPU:0")["current"] > before)
    except ValueError:
        return False
