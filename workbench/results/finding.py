"""`Finding`: one cause that was found, with its place in the user's code and its fix."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.config import Config
from workbench.results.context import Located
from workbench.results.trial import Trial

Severity = Literal["info", "warning", "error"]


Kind = Literal[
    "input_bound",
    "compute_bound",
    "overhead_bound",
    "balanced",
    "python_map",
    "python_source",
    "unvectorized_map",
    "cache_after_random",
    "shuffle_memory",
    "recompiling",
    "retracing",
    "nan_input",
    "nan_forward",
    "nan_gradient",
    "diverging",
    "label_range",
    "dtype_mismatch",
    "shape_mismatch",
    "graph_error",
    "memory_leak",
    "predict_in_loop",
]


@dataclass(frozen=True, kw_only=True)
class Finding(Located):
    kind: Kind
    severity: Severity
    name: str  # the stage, layer or input, as the user named it
    message: str
    fix: Config | None = None
    trial: Trial | None = None  # of the fix
    change: str = ""  # code to write, where no knob does it
    step: int | None = None  # the batch, from 0, at which a fault came
    row: int | None = None  # in the user's own data, from 0
    column: int | None = None
    details: str = field(default="", repr=False)  # the full traceback

    def __str__(self) -> str:
        return self.message
