"""The knobs that act on how the training step is compiled."""

from typing import Any

from workbench.capture.describe import xla_obstacle
from workbench.capture.keras_private import build_from_one_replica
from workbench.config import Config
from workbench.records.messages import Readback


def apply_step_knobs(model: Any, config: Config, readback: Readback) -> None:
    distributed = model.distribute_strategy.num_replicas_in_sync > 1
    if distributed:
        build_from_one_replica(model)

    xla = model.jit_compile if config.xla is None else config.xla
    obstacle = "Keras turns XLA off under several replicas" if distributed else xla_obstacle(model)
    if xla and obstacle:
        readback.ignored["xla"] = obstacle
    model.jit_compile = bool(xla and not obstacle)

    steps = config.steps_per_execution or model.steps_per_execution
    if steps > 1 and distributed:
        readback.ignored["steps_per_execution"] = "Keras cannot fuse steps under the mirrored strategy"
        steps = 1
    model.steps_per_execution = steps
