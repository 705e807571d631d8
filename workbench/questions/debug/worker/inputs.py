"""How findings name the rows and the parts of the user's data."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from workbench.capture.origins import line_of
from workbench.compat.interfaces import ModelLike
from workbench.protocol.rules import Where
from workbench.worker.setup import Setup

# The parts of a batch: each one's name in `fit`, and in a sentence.
_PARTS = (("x", "input"), ("y", "labels"), ("sample_weight", "sample weights"))


@dataclass(frozen=True)
class NumberedBatch:
    """A batch, with the number of its step (from 0) and those of its rows."""

    step: int
    data: Any
    rows: Any  # each example's number in the user's data, or None

    def row(self, index: int | None) -> int | None:
        """Return the row of the user's data that this example came from, if that is known."""
        if index is None or self.rows is None or self.rows.shape.rank != 1:
            return None
        return int(self.rows[index]) if index < len(self.rows) else None

    def describe(self, index: int | None) -> str:
        """Return a phrase such as "row 300 of your data (batch 9)"."""
        if self.row(index) is not None:
            return f"row {self.row(index)} of your data (batch {self.step})"
        return f"batch {self.step}" if index is None else f"example {index} of batch {self.step}"

    @property
    def size(self) -> int:
        for part in tf.nest.flatten(self.data):
            if part is not None and part.shape.rank:
                return int(part.shape[0] or 1)
        return 1


def input_name(model: ModelLike, path: tuple[Any, ...]) -> tuple[str, str]:
    """Return the name of the part of a batch at `path`, and the phrase for it in a message."""
    part, *keys = path
    argument, noun = _PARTS[min(part, 2)]
    inputs = getattr(model, "inputs", None) or []
    key = keys[0] if keys else 0
    name = argument + "".join(f"[{each}]" for each in keys)
    if isinstance(key, str):
        name = ".".join(map(str, keys))
    elif part == 0 and key < len(inputs):
        is_automatic = inputs[key].name.startswith(("input_layer", "keras_tensor"))
        if not is_automatic:
            name = inputs[key].name
    return name, f"the {noun} `{name}`"


def data_location(setup: Setup) -> Where:
    """Return the line of the pipeline's source, or else the call of `fit`."""
    source = setup.pipeline.chain()[0].location if setup.pipeline else None
    return source or line_of(setup.workload.origins.fit)
