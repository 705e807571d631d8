"""`Lineage`: the weights that a training has passed through.

It tells whether resuming would discard other weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from workbench.capture.describe import optimizers_of
from workbench.capture.state import own_variables
from workbench.capture.weights import checksum
from workbench.capture.workload import short_digest
from workbench.compat.interfaces import ModelLike


def digest_of(model: ModelLike, values: Sequence[Any]) -> str:
    """Return a digest of the weights among `values`, which are those of `own_variables`.

    Checkpoints store it, so it must not change.
    """
    weights = {id(weight) for weight in model.weights if weight.dtype != "string"}
    checksums = [
        checksum(np.asarray(value, np.float32))
        for variable, value in zip(own_variables(model), values, strict=True)
        if id(variable) in weights
    ]
    return short_digest(checksums)


def update_counts(model: ModelLike) -> list[int]:
    """Return the number of updates that each optimizer has made."""
    return [int(optimizer.iterations.numpy()) for optimizer in optimizers_of(model).values()]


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
        digest = digest_of(model, [each.numpy() for each in own_variables(model)])
        return cls(digest, max(update_counts(model), default=0), zeros, bool(model.weights))


@dataclass
class Lineage:
    # `updates` and `zeros` are those of the `Weights` that the training began with.
    updates: int
    zeros: list[int]
    data: str  # a digest
    # The ids of the model objects that it has trained.
    models: list[str] = field(default_factory=list)
    # For each digest, the epochs that were finished then.
    weights: dict[str, int] = field(default_factory=dict)

    def has_learnt_elsewhere(self, given: Weights, model_id: str | None) -> bool:
        """Return whether weights that this training has not seen were trained outside it.

        A model that was built anew has other weights too, but is as untrained as the first one was.
        """
        has_fewer_zeros = not set(self.zeros).issubset(given.zeros)
        has_learnt = model_id in self.models or given.updates > self.updates or has_fewer_zeros
        return given.exist and has_learnt
