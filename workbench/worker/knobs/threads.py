"""The `threads` knob: the size of TensorFlow's two thread pools."""

from typing import Any

import tensorflow as tf

from workbench.capture.workload import GlobalSettings
from workbench.compat.interfaces import ModelLike
from workbench.config import Config
from workbench.runner.container import core_count
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase
from workbench.worker.restored import Restored


class Threads(KnobHandler):
    names, phase = ("threads",), Phase.PROCESS

    def read(self, model: ModelLike, arguments: Arguments) -> dict[str, Any]:
        return {"threads": tf.config.threading.get_intra_op_parallelism_threads() or None}

    def configure_process(self, config: Config, own: GlobalSettings) -> None:
        within, between = (config.threads, config.threads) if config.threads else own.threads
        tf.config.threading.set_intra_op_parallelism_threads(within)
        tf.config.threading.set_inter_op_parallelism_threads(between)

    def read_back(self, target: Restored) -> dict[str, Any]:
        return {"threads": tf.config.threading.get_intra_op_parallelism_threads() or core_count()}

    def write(self, edits: Edits, target: Restored) -> None:
        program = edits.program
        setters = ("set_intra_op_parallelism_threads", "set_inter_op_parallelism_threads")
        for setter, own in zip(setters, target.workload.description.settings.threads, strict=True):
            if not program.set_in_calls(
                [setter], "num_threads", 0, str(edits.config.threads), has_run=bool(own)
            ):
                name = program.module("tensorflow", program.top)
                program.first_of_all(f"{name}.config.threading.{setter}({edits.config.threads})")
