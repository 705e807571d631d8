"""`Lineage`: the weights that a training has passed through.

It tells whether resuming would discard other weights.
"""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from workbench.capture.describe import optimizers_of
from workbench.capture.state import own_variables
from workbench.compat.interfaces import ModelLike


def digest_of(model: ModelLike, values: Sequence[Any]) -> str:
    """Return a digest of the weights among `values`, which are those of the model's `own_variables`."""
    weights = {id(weight) for weight in model.weights if weight.dtype != "string"}
    chosen = (
        value
        for variable, value in zip(own_variables(model), values, strict=True)
        if id(variable) in weights
    )
    checksums = [zlib.crc32(np.ascontiguousarray(value, np.float32).data) for value in chosen]
    return hashlib.sha256(ascii(checksums).encode()).hexdigest()[:16]


def updates_of(model: ModelLike) -> int:
    return max(
        (int(optimizer.iterations.numpy()) for optimizer in optimizers_of(model).values()),
        default=0,
    )


@dataclass(frozen=True)
class Weights:
    """What can be told of a model's weights."""

    digest: str
    updates: int
    zeros: list[int]  # the places of those that are all zero, as a bias is until it learns
    exist: bool  # False for a model that is not built

    @classmethod
    def of(cls, model: ModelLike) -> Self:
        zeros = [
            place
            for place, weight in enumerate(model.weights)
            if not np.any(np.asarray(weight.numpy(), bool))
        ]
        return cls(
            digest_of(model, [each.numpy() for each in own_variables(model)]),
            updates_of(model),
            zeros,
            bool(model.weights),
        )


@dataclass
class Lineage:
    updates: int  # these two are of the weights that the training began with
    zeros: list[int]
    data: str  # a digest
    # The ids of the model objects that it has trained.
    models: list[str] = field(default_factory=list)
    # For each digest, the epochs that were finished then.
    weights: dict[str, int] = field(default_factory=dict)

    def has_learnt_elsewhere(self, given: Weights, model_id: str | None) -> bool:
        """Whether the weights come from outside this training. A model that was built anew for it has other weights
        too, but is as untrained as the first one was."""
        if given.digest in self.weights or not given.exist:
            return False
        return (
            model_id in self.models
            or given.updates > self.updates
            or not {*self.zeros} <= {*given.zeros}
        )
