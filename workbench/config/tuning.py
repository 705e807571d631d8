"""The values that `tune` tries for knobs whose best value depends on the machine or the code.

Each function returns them with the most promising first.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from workbench.config.fusing import nearest_that_fits

# It is proposed only for calls whose steps are quick, and so small.
PREDICT_BATCH = 256


@dataclass(frozen=True, kw_only=True)
class Circumstances:
    """What the values worth trying depend on."""

    cores: int
    gpus: int
    written: Mapping[str, Any]  # the knobs' present values, as `Config.to_dict` gives them
    model_seconds: float  # of one step, without waiting for input or recompiling
    whole_steps: int | None  # a number that `steps_per_execution` must divide, if there is one


def batch_sizes(given: Circumstances) -> list[int]:
    return [given.written.get("batch_size", 32) * factor for factor in (2, 4, 8)]


def parallel_calls(given: Circumstances) -> list[int | str]:
    return ["auto", max(8, 2 * given.cores), max(32, 4 * given.cores)]


def strategies(given: Circumstances) -> list[str]:
    return ["mirrored", "single"] if given.gpus > 1 else ["single"]


def steps_per_call(given: Circumstances) -> list[int]:
    if given.model_seconds < 0.004:
        wanted = [128, 32, 8]
    elif given.model_seconds < 0.03:
        wanted = [8, 32]
    else:
        wanted = [4]
    fitting = dict.fromkeys(nearest_that_fits(count, given.whole_steps) for count in wanted)
    return [count for count in fitting if count > given.written.get("steps_per_execution", 1)]


def thread_counts(given: Circumstances) -> list[int]:
    return [given.cores // 2, 1] if given.cores >= 4 else [1]


def allocators(given: Circumstances) -> list[str]:
    return [] if given.gpus else ["pooled", "system"]


def devices(given: Circumstances) -> list[str]:
    return ["CPU:0"] if given.gpus else []


def process_counts(given: Circumstances) -> list[int]:
    return [given.cores] if given.cores > 1 else []


def validation_batch_sizes(given: Circumstances) -> list[int]:
    size = larger_validation_batch(given.written)
    return [size] if size else []


def larger_validation_batch(written: Mapping[str, Any]) -> int | None:
    """Return a validation batch size worth trying, or None if the present one is near it.

    Without gradients, four times the training's batch needs no more memory than a training step.
    """
    size: int = 4 * written.get("batch_size", 32)
    present = written.get("validation_batch_size", size)
    return size if size >= 2 * present else None
