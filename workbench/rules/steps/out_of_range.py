"""Labels beyond the outputs, and ids beyond an Embedding. A GPU and XLA raise no error for them."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.origins import layer_location
from workbench.protocol.rules import Hypothesis, hypothesis, in_brackets
from workbench.questions.debug.worker.evidence import AnyStep
from workbench.questions.debug.worker.inputs import data_location
from workbench.questions.debug.worker.step import Lookup, holds_numbers
from workbench.results.plurals import counted
from workbench.rules.runtime.graph_error import GRAPH_ERROR
from workbench.rules.runtime.label_range import LABEL_RANGE


@AnyStep.rule(order=20)
def out_of_range(seen: AnyStep) -> Iterator[Hypothesis]:
    batch = seen.batch
    for index, lookup in enumerate(seen.step.taps.tapped.lookups):
        low, high = seen.values.ranges[index]
        if not (low < -1e-6 or high > lookup.most + 1e-6):
            continue
        example = _first_example(batch.data, lookup, high if high > lookup.most else low)
        for ranges in seen.later_ranges():  # so that the advice holds for those batches too
            low = min(low, ranges[index][0])
            high = max(high, ranges[index][1])
        is_too_high = high > lookup.most
        reach = f"reach {high if is_too_high else low:g}"
        first = f"The first out of range is in {batch.describe(example)}."
        fields: dict[str, Any] = {"step": batch.step, "row": batch.row(example)}
        if lookup.layer:
            name = lookup.layer.name
            where = layer_location(lookup.layer, seen.setup.workload.origins)
            advice = "Ids must not be negative."
            if is_too_high:
                advice = f"Give it input_dim={high + 1:.0f} or more."
            message = (
                f"Ids {reach}, and the Embedding `{name}`{in_brackets(where)} has"
                f" {counted(lookup.most + 1, 'row')}, numbered 0 to {lookup.most}. {first} {advice}"
            )
            yield hypothesis(GRAPH_ERROR, name, where, message, **fields)
        else:
            limit, advice = _about_labels(lookup, low, high)
            message = f"Labels {reach}, and {limit}. {first} {advice}"
            yield hypothesis(LABEL_RANGE, "y", data_location(seen.setup), message, **fields)


def _about_labels(lookup: Lookup, low: float, high: float) -> tuple[str, str]:
    """Return a clause on what limits the labels, and the advice."""
    if lookup.binary:
        return "binary cross-entropy takes them between 0 and 1", "Scale them to that."
    limit = f"the model has {counted(lookup.most + 1, 'output')}, numbered 0 to {lookup.most}"
    if low < 0:
        return limit, "Drop the negative ones, or give the loss ignore_class."
    if low >= 1 and high - low <= lookup.most:
        return limit, f"They start at {low:g}: subtract that."
    return limit, f"Give the model {high + 1:.0f} outputs."


def _first_example(data: Any, lookup: Lookup, extreme: float) -> int | None:
    """Return the first example out of range, in the part of the batch that holds `extreme`."""
    x, y, _ = keras.utils.unpack_x_y_sample_weight(data[:3] if type(data) is tuple else data)
    for part in filter(holds_numbers, tf.nest.flatten(x if lookup.layer else y)):
        values = part.numpy()
        if (values == extreme).any():
            return int(np.argwhere((values < 0) | (values > lookup.most))[0][0])
    return None
