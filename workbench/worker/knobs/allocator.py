"""The `allocator` knob: whether tensors on the CPU come from the system or TensorFlow's pool."""

import os

import tensorflow as tf

from workbench.capture.workload import GlobalSettings
from workbench.compat.interfaces import ModelLike
from workbench.config import Config
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase, Values
from workbench.worker.restored import Restored

_VARIABLE = "TF_CPU_ALLOCATOR_USE_BFC"
_VARIABLE_VALUES = {"pooled": "true", "system": "false"}


class Allocator(KnobHandler):
    names = ("allocator",)
    phase = Phase.PROCESS

    def read(self, model: ModelLike, arguments: Arguments) -> Values:
        is_pooled = os.environ.get(_VARIABLE, "").lower() in {"1", "true"}
        return {"allocator": "pooled" if is_pooled else "system"}

    def configure_process(self, config: Config, own: GlobalSettings) -> None:
        if config.allocator:
            os.environ[_VARIABLE] = _VARIABLE_VALUES[config.allocator]

    def observe_process(self) -> None:
        self._is_pooled = _counts_small_tensors()  # measured here, while nothing else allocates

    def read_back(self, target: Restored) -> Values:
        return self.confirm("pooled" if self._is_pooled else "system", target)

    def write(self, edits: Edits, target: Restored) -> None:
        module = edits.program.module("os", edits.program.top)
        edits.program.first_of_all(f'{module}.environ["{_VARIABLE}"] = "{os.environ[_VARIABLE]}"')


def _counts_small_tensors() -> bool:
    """Return whether the pool is in use.

    The system's allocator keeps no statistics, and oneDNN's counts only large tensors.
    """
    try:
        with tf.device("CPU:0"):
            before = tf.config.experimental.get_memory_info("CPU:0")["current"]
            _held = [tf.range(3) for _ in range(8)]
            return bool(tf.config.experimental.get_memory_info("CPU:0")["current"] > before)
    except ValueError:
        return False
