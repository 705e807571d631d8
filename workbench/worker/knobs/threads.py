"""The `threads` knob: the size of TensorFlow's two thread pools."""

import tensorflow as tf

from workbench.capture.workload import GlobalSettings
from workbench.compat.interfaces import ModelLike
from workbench.config import Config
from workbench.runner.container import core_count
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase, Values
from workbench.worker.restored import Restored

_SETTERS = ("set_intra_op_parallelism_threads", "set_inter_op_parallelism_threads")


class Threads(KnobHandler):
    names = ("threads",)
    phase = Phase.PROCESS

    def read(self, model: ModelLike, arguments: Arguments) -> Values:
        return {"threads": tf.config.threading.get_intra_op_parallelism_threads() or None}

    def configure_process(self, config: Config, own: GlobalSettings) -> None:
        for setter, own_count in zip(_SETTERS, own.threads, strict=True):
            getattr(tf.config.threading, setter)(config.threads or own_count)

    def read_back(self, target: Restored) -> Values:
        return {"threads": super().read_back(target)["threads"] or core_count()}

    def write(self, edits: Edits, target: Restored) -> None:
        program = edits.program
        count = str(edits.config.threads)
        for setter, own in zip(_SETTERS, target.workload.description.settings.threads, strict=True):
            if not program.set_in_calls([setter], "num_threads", 0, count, has_run=bool(own)):
                tensorflow = program.module("tensorflow", program.top)
                program.first_of_all(f"{tensorflow}.config.threading.{setter}({count})")
