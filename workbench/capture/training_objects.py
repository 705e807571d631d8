"""The model, the data and the callbacks for a real training, in linked parts of the snapshot.

A burst restores each of them alone. In a real training they must share what they share in the
user's code.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import keras
import tensorflow as tf

from workbench.capture import archive
from workbench.capture.arguments import training_arguments, validation_arguments
from workbench.capture.building import to_stage
from workbench.capture.linking import Known
from workbench.capture.rebinding import function_for
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike

MODEL = "linked_model"
DATA = "linked_data"
CALLBACKS = "linked_callbacks"
LENT = "lent"
# The layers are not on disk: each process takes them from the model that `build_model` gave it.
_LAYERS = "layers"


@dataclass(frozen=True)
class Lent:
    """What the kernel adds for one training."""

    callbacks: list[Any] | None = None  # in the place of those in the snapshot
    summary: dict[str, Any] | None = None  # the default writer of `tf.summary`, with its step


@dataclass
class TrainingObjects:
    folder: Path
    # The parts that this process has, in their order.
    parts: dict[str, Any] = field(default_factory=dict)
    known: Known = field(default_factory=Known)

    @classmethod
    def of(
        cls,
        folder: Path,
        model: ModelLike,
        named: Mapping[str, Any],
        left_behind: Mapping[str, str],
    ) -> Self:
        """Collect them from the model and from `named`, the arguments of `fit`.

        Arrays are left out, since Keras trains on a copy of them.
        """
        given = {"x": named["x"], "validation": named.get("validation_data")}
        data = {}
        for name, value in given.items():
            if value is None or name in left_behind:
                continue
            if isinstance(value, tf.data.Dataset):
                data[name] = value
            elif not are_arrays(value):
                convert: Any = training_arguments if name == "x" else validation_arguments
                data[name] = convert(named)["x"]
        return cls(folder, {MODEL: model, DATA: data})

    def store(self, lent: Lent | None = None) -> Known:
        """Write the parts as they are now, and return the objects in them."""
        parts = dict(self.parts)
        if DATA in parts:
            parts[DATA] = {name: _as_stage(value) for name, value in parts[DATA].items()}
        if lent:
            parts[LENT] = lent
        return archive.write_linked(self.folder, parts, Known())

    def lend(self, lent: Lent) -> Known:
        """Write only what the kernel adds, and return the objects in all parts."""
        return archive.write_linked(self.folder, {LENT: lent}, self.known)

    def restore(self, *names: str) -> None:
        """Load those of these parts that are in the snapshot, unless this process has them."""
        for name in names:
            if name not in self.parts and (self.folder / name).exists():
                self.parts[name], self.known.parts[name] = archive.read_with_objects(
                    self.folder, name, self.known
                )

    def link_layers(self, model: ModelLike) -> None:
        self.known.parts[_LAYERS] = keras_private.parts_of(model)


def are_arrays(data: Any) -> bool:
    return bool(keras.tree.is_nested(data) or hasattr(data, "shape"))


def default_summary(defaults: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return a copy of a thread's `summary_defaults`, unless it has set none."""
    return dict(defaults) if defaults["writer"] or defaults["step"] is not None else None


def _as_stage(data: Any) -> Any:
    if not isinstance(data, tf.data.Dataset):
        return data
    return to_stage(data, functools.partial(function_for, keep_draws=True))
