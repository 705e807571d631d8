"""Findings about the data: values that are not finite, and labels or ids that are out of range."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.building import build, then
from workbench.capture.origins import layer_location, line_of
from workbench.capture.stages import Stage
from workbench.compat.interfaces import ModelLike
from workbench.questions.debug.worker.findings import Where, in_brackets, new_finding
from workbench.questions.debug.worker.step import Lookup
from workbench.results.finding import Finding
from workbench.results.plurals import counted
from workbench.worker import explain
from workbench.worker.setup import Setup


@dataclass(frozen=True)
class NumberedBatch:
    """A batch, with the number of its step (from 0) and those of its rows."""

    step: int
    data: Any
    rows: Any  # each example's number in the user's data, or None

    def row(self, index: int | None) -> int | None:
        known = (
            index is not None
            and self.rows is not None
            and self.rows.shape.rank == 1
            and index < len(self.rows)
        )
        return int(self.rows[index]) if known else None

    def describe(self, index: int | None) -> str:
        """Such as: row 300 of your data (batch 9)."""
        if (row := self.row(index)) is not None:
            return f"row {row} of your data (batch {self.step})"
        return f"batch {self.step}" if index is None else f"example {index} of batch {self.step}"

    @property
    def size(self) -> int:
        sizes = (
            part.shape[0]
            for part in tf.nest.flatten(self.data)
            if part is not None and part.shape.rank
        )
        return int(next(sizes, 1) or 1)


@dataclass(frozen=True)
class _BadValue:
    path: tuple[Any, ...]
    index: tuple[int, ...]
    value: str


def _first_bad(element: Any) -> _BadValue | None:
    for path, part in keras.tree.flatten_with_path(
        element if type(element) is tuple else (element,)
    ):
        dense = part.to_tensor() if isinstance(part, tf.RaggedTensor) else part
        is_float = isinstance(dense, tf.Tensor) and dense.dtype.is_floating
        if is_float and len(found := tf.where(~tf.math.is_finite(dense[None]))):
            index = tuple(found[0].numpy().tolist()[1:])
            value = float(dense[index] if index else dense)
            return _BadValue(tuple(path), index, "NaN" if np.isnan(value) else "infinite")
    return None


def input_name(model: ModelLike, path: tuple[Any, ...]) -> tuple[str, str]:
    """The name of the part of a batch at `path`, and the phrase for it in a message."""
    part, *rest = path
    own = ("x", "y", "sample_weight")[min(part, 2)]
    names = (
        [str(tensor.name) for tensor in getattr(model, "inputs", None) or []] if part == 0 else []
    )
    at = rest[0] if rest else 0
    if isinstance(at, str):
        name = ".".join(map(str, rest))
    elif at < len(names) and not names[at].startswith(("input_layer", "keras_tensor")):
        name = names[at]
    else:
        name = own + "".join(f"[{key}]" for key in rest)
    return name, f"the {('input', 'labels', 'sample weights')[min(part, 2)]} `{name}`"


def _first_bad_stage(pipeline: Stage, row: int) -> tuple[Stage, _BadValue] | None:
    """The first stage that gives a bad value for this row of the source."""
    first, *rest = pipeline.chain()
    current = then(then(first, "skip", count=row), "take", count=1)
    for stage in [first, *(stage for stage in rest if stage.kind in {"map", "batch"})]:
        if stage is not first:
            current = (
                stage.changed(drop_remainder=False) if stage.kind == "batch" else stage
            ).after(current)
        if bad := _first_bad(next(iter(build(current)))):
            return stage, bad
    return None


def data_location(setup: Setup) -> Where:
    source = setup.pipeline.chain()[0].location if setup.pipeline else None
    return source or line_of(setup.workload.origins.fit)


def nan_input(setup: Setup, batch: NumberedBatch, loss_is_finite: bool) -> Finding:
    bad = _first_bad(batch.data)
    assert bad
    index, *within = bad.index or (None,)
    row, where = batch.row(index), data_location(setup)
    name, called = input_name(setup.model, bad.path)
    remedy = "Fill or drop the missing values."
    if row is not None and setup.pipeline:
        unknown = (
            "The row itself is finite: a random stage of the pipeline makes this, or one that mixes"
            " examples."
        )
        try:
            stage, own = _first_bad_stage(setup.pipeline, row) or (None, None)
        except tf.errors.OpError as error:
            stage, own, unknown = (
                None,
                None,
                f"The row could not be followed alone through the stages: {explain.cause(error)}",
            )
        # The source holds the bad value, so name its place there.
        if stage and own and stage.input is None:
            bad, within = own, list(own.index)
            name, called = input_name(setup.model, own.path)
        elif stage:
            name, where = stage.label, stage.location
            remedy = f"The row itself is finite: the {stage.name}{in_brackets(where)} makes this."
        else:
            remedy = unknown
    column = within[0] if len(within) == 1 else None
    in_row = (
        f", column {column}"
        if len(within) == 1
        else f", position {tuple(within)}"
        if within
        else ""
    )
    spot = (
        f"Row {row}{in_row} of {called}"
        if row is not None
        else f"Example {index}{in_row} of {called}"
    )
    hidden = " The loss is still finite there, which hides it." if loss_is_finite else ""
    message = f"{spot} is {bad.value}, in batch {batch.step}.{hidden} {remedy}"
    return new_finding("nan_input", name, where, message, step=batch.step, row=row, column=column)


def _first_out_of_range(batch: NumberedBatch, lookup: Lookup, extreme: float) -> int | None:
    """The first example out of range, in that part of the batch which holds the `extreme` value."""
    x, y, _ = keras.utils.unpack_x_y_sample_weight(
        batch.data[:3] if type(batch.data) is tuple else batch.data
    )
    for part in tf.nest.flatten(x if lookup.layer else y):
        numeric = (
            isinstance(part, tf.Tensor)
            and part.shape.rank
            and (part.dtype.is_integer or part.dtype.is_floating)
        )
        if numeric and ((values := part.numpy()) == extreme).any():
            return int(np.argwhere((values < 0) | (values > lookup.most))[0][0])
    return None


def out_of_range(
    setup: Setup, batch: NumberedBatch, lookup: Lookup, in_batch: Any, seen: Any
) -> Finding:
    """`in_batch` and `seen` are the least and the greatest value in this batch, and in all that were read."""
    index = _first_out_of_range(
        batch, lookup, in_batch[1] if in_batch[1] > lookup.most else in_batch[0]
    )
    low, high = seen
    reach = f"reach {high if high > lookup.most else low:g}"
    first = f"The first out of range is in {batch.describe(index)}."
    if lookup.layer:
        where = layer_location(lookup.layer, setup.workload.origins)
        remedy = (
            f"Give it input_dim={high + 1:.0f} or more."
            if high > lookup.most
            else "Ids must not be negative."
        )
        message = (
            f"Ids {reach}, and the Embedding `{lookup.layer.name}`{in_brackets(where)} has "
            f"{counted(lookup.most + 1, 'row')}, numbered 0 to {lookup.most}. {first} {remedy}"
        )
        return new_finding(
            "graph_error", lookup.layer.name, where, message, step=batch.step, row=batch.row(index)
        )
    if lookup.binary:
        message = (
            f"Labels {reach}, and binary cross-entropy takes them between 0 and 1. {first} Scale"
            " them to that."
        )
    else:
        if low < 0:
            remedy = "Drop the negative ones, or give the loss ignore_class."
        elif low >= 1 and high - low <= lookup.most:
            remedy = f"They start at {low:g}: subtract that."
        else:
            remedy = f"Give the model {high + 1:.0f} outputs."
        outputs = f"{counted(lookup.most + 1, 'output')}, numbered 0 to {lookup.most}"
        message = f"Labels {reach}, and the model has {outputs}. {first} {remedy}"
    return new_finding(
        "label_range", "y", data_location(setup), message, step=batch.step, row=batch.row(index)
    )
