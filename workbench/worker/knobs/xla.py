"""The knobs that act on how the training step is compiled."""

from typing import Any

from workbench.capture.describe import xla_obstacle
from workbench.config import Config
from workbench.protocol.messages import Readback


def apply_step_knobs(model: Any, config: Config, readback: Readback, strategys_obstacle: str | None) -> None:
    xla = model.jit_compile if config.xla is None else config.xla
    obstacle = strategys_obstacle or xla_obstacle(model)
    if xla and obstacle:
        readback.ignored["xla"] = obstacle
    model.jit_compile = bool(xla and not obstacle)
    model.steps_per_execution = config.steps_per_execution or model.steps_per_execution
