"""A NaN or an infinity in the inputs, the labels or the sample weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from workbench.capture.building import build, then
from workbench.capture.stages import Stage
from workbench.protocol.rules import Hypothesis, hypothesis, in_brackets
from workbench.questions.debug.worker.evidence import AnyStep
from workbench.questions.debug.worker.inputs import data_location, input_name
from workbench.questions.debug.worker.step import is_float_tensor
from workbench.results.finding_kinds import FindingKind
from workbench.worker import explain

NAN_INPUT = FindingKind("nan_input", "NaN or infinity in the data", quiz_answer="the data")


@dataclass(frozen=True)
class _BadValue:
    path: tuple[Any, ...]  # of its tensor, in the batch or the element
    index: list[int]  # within that tensor
    value: str


@AnyStep.rule(order=10)
def nan_input(seen: AnyStep) -> Iterator[Hypothesis]:
    if seen.values.finite_inputs or (seen.step.handles_nan and not seen.is_broken):
        return
    setup = seen.setup
    bad = _first_bad(seen.batch.data)
    assert bad
    example = bad.index[0] if bad.index else None
    position = bad.index[1:]
    row = seen.batch.row(example)
    name, phrase = input_name(setup.model, bad.path)
    where = data_location(setup)
    advice = "Fill or drop the missing values."
    if row is not None and setup.pipeline:
        try:
            stage, in_stage = _first_bad_stage(setup.pipeline, row)
        except tf.errors.OpError as error:
            advice = (
                f"The row could not be followed alone through the stages: {explain.cause(error)}"
            )
        else:
            if in_stage is None:
                advice = (
                    "The row itself is finite: a random stage of the pipeline makes this, or one"
                    " that mixes examples."
                )
            elif stage.input is None:  # the source holds the bad value, so name its place there
                bad = in_stage
                position = bad.index
                name, phrase = input_name(setup.model, bad.path)
            else:
                name = stage.label
                where = stage.location
                advice = (
                    f"The row itself is finite: the {stage.name}{in_brackets(where)} makes this."
                )

    spot = f"Example {example}" if row is None else f"Row {row}"
    column = None
    if len(position) == 1:
        column = position[0]
        spot += f", column {column}"
    elif position:
        spot += f", position {tuple(position)}"
    if math.isfinite(seen.values.figures.loss):
        advice = f"The loss is still finite there, which hides it. {advice}"
    step = seen.batch.step
    message = f"{spot} of {phrase} is {bad.value}, in batch {step}. {advice}"
    yield hypothesis(NAN_INPUT, name, where, message, step=step, row=row, column=column)


def _first_bad(element: Any) -> _BadValue | None:
    parts = element if type(element) is tuple else (element,)
    for path, part in keras.tree.flatten_with_path(parts):
        dense = part.to_tensor() if isinstance(part, tf.RaggedTensor) else part
        if not is_float_tensor(dense):
            continue
        values = dense[None]  # `where` needs an axis, which a scalar lacks
        indices = tf.where(~tf.math.is_finite(values)).numpy()
        if len(indices):
            index = indices[0].tolist()
            is_nan = math.isnan(values[tuple(index)])
            return _BadValue(tuple(path), index[1:], "NaN" if is_nan else "infinite")
    return None


def _first_bad_stage(pipeline: Stage, row: int) -> tuple[Stage, _BadValue | None]:
    """Send one row of the source through the stages. Return the first that gives a bad value."""
    source, *later = pipeline.chain()
    alone = then(then(source, "skip", count=row), "take", count=1)
    for stage in [source, *later]:
        if stage is not source:
            if stage.kind == "map":
                alone = stage.after(alone)
            elif stage.kind == "batch":
                alone = stage.changed(drop_remainder=False).after(alone)
            else:
                continue
        if bad := _first_bad(next(iter(build(alone)))):
            return stage, bad
    return pipeline, None
