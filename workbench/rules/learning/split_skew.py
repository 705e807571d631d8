"""Validation data that is unlike the training data: other classes, or another preparation."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from workbench.capture.loops.batches import rows_in
from workbench.protocol.rules import Hypothesis, hypothesis, in_brackets
from workbench.questions.debug.worker.edits import NoEdit
from workbench.questions.debug.worker.inputs import input_name
from workbench.questions.debug.worker.learning.data import DataSample, TrialData, in_batches
from workbench.questions.debug.worker.learning.evidence import Experiment, ValidationSplit
from workbench.questions.debug.worker.learning.scales import rescaled, scales_of
from workbench.questions.debug.worker.learning.scoring import class_numbers
from workbench.questions.debug.worker.learning.trace import ModelOutput
from workbench.questions.debug.worker.learning.training import Intervention
from workbench.results.finding_kinds import FindingKind
from workbench.worker.editing.model import Edits
from workbench.worker.feed import is_arrays

SPLIT_SKEW = FindingKind("split_skew", "a skewed split", quiz_answer="the data")

_LEAST_ROWS = 30
_UNSEEN = 0.05  # the share of the validation in classes that the training lacks
_UNLIKE = 0.6  # the total variation distance between the two distributions of classes
_ARRAYS = np.ndarray | tf.Tensor | pd.DataFrame | pd.Series


@ValidationSplit.rule(order=10, topic="the validation split")
def other_classes(split: ValidationSplit) -> Iterator[Hypothesis]:
    is_whole = split.training.is_whole and split.validation.is_whole
    if not is_whole or split.validation.rows < _LEAST_ROWS:
        return
    arguments = split.setup.own_arguments
    advice = "Shuffle the rows once before you split them."
    if "validation_split" in arguments:
        advice = f"validation_split takes the last rows, before any shuffle. {advice}"
    for output in split.trace.scored_outputs:
        has_one_class = output.problem == "classes" or (
            output.problem == "binary" and output.units == 1
        )
        if not has_one_class or output.values.ndim > 2:
            continue
        difference = _difference_in_classes(split, output)
        if not difference:
            continue
        shuffling = Intervention("the rows shuffled first", of_data=_split_anew)
        experiment = Experiment(
            shuffling if _can_be_mixed(split.training.batches + split.validation.batches) else None,
            partial(_write_shuffled_rows, arguments),
            criterion="nothing",
            is_certain=True,
            output=output.index,
            spoils_validation=True,
        )
        yield hypothesis(
            SPLIT_SKEW, "validation", split.where, f"{difference} {advice}", experiment
        )


def _count_classes(sample: DataSample, output: ModelOutput) -> Counter[int]:
    rows = [each[output.label_index].reshape(-1, output.labels.shape[1]) for each in sample.labels]
    return Counter(class_numbers(np.concatenate(rows)).tolist())


def _difference_in_classes(split: ValidationSplit, output: ModelOutput) -> str:
    """Return a sentence on how the validation's classes differ, or nothing if they hardly do."""
    training = _count_classes(split.training, output)
    validation = _count_classes(split.validation, output)
    excess = {
        each: validation[each] / validation.total() - training[each] / training.total()
        for each in training | validation
    }
    the_data = f"the validation data{in_brackets(split.where)}"
    unseen = [
        each for each, count in validation.most_common() if count >= 10 and not training[each]
    ]
    unseen_share = sum(excess[each] for each in unseen)
    if unseen_share >= _UNSEEN:
        listed = ", ".join(map(str, sorted(unseen[:5])))
        if len(unseen) > 5:
            listed += " and more"
        subject = f"Classes {listed} are" if len(unseen) > 1 else f"Class {listed} is"
        return f"{subject} only in {the_data}, with {unseen_share:.0%} of its rows."
    most = max(excess, key=excess.__getitem__)
    distance = sum(map(abs, excess.values())) / 2
    if distance >= _UNLIKE or (len(validation) == 1 and excess[most] > 0.3):
        return (
            f"Class {most} is {validation[most] / validation.total():.0%} of {the_data}, and"
            f" {training[most] / training.total():.0%} of the training data."
        )
    return ""


def _can_be_mixed(batches: list[Any]) -> bool:
    """Return whether all batches are dense tensors of the same shapes and types."""
    layouts = set()
    for parts in map(tf.nest.flatten, batches):
        if not all(isinstance(part, tf.Tensor) for part in parts):
            return False
        layouts.add(str([(part.shape[1:], part.dtype) for part in parts]))
    return len(layouts) == 1


def _split_anew(data: TrialData) -> TrialData:
    rows = tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *data.training, *data.held_out)
    order = random.Random(0).sample(range(rows_in(rows)), rows_in(rows))
    shuffled = tf.nest.map_structure(lambda part: tf.gather(part, order), rows)
    batches = in_batches(shuffled, rows_in(data.training[0]))
    count = len(data.training)
    return TrialData(batches[:count], batches[count:] or batches[-1:])


def _write_shuffled_rows(arguments: dict[str, Any], edits: Edits) -> None:
    """Give `fit` its arrays in one random order, so that `validation_split` takes a fair sample."""
    if not (arguments.get("validation_split") and is_arrays(arguments["x"])):
        raise NoEdit("your own code splits the rows")
    program = edits.program
    call = program.fit_call()
    names = [name for name in ("x", "y", "sample_weight") if arguments.get(name) is not None]
    codes = {name: call.get(name) for name in names}
    if not all(codes[name] and isinstance(arguments[name], _ARRAYS) for name in names):
        raise NoEdit("fit does not get its inputs and labels as one array each")
    numpy = program.module("numpy")
    order = program.unused_name("order")
    program.before_fit(f"{order} = {numpy}.random.default_rng(0).permutation(len({codes['x']}))")
    for name, code in codes.items():
        # The snapshot holds a table of floats as an array, so an array may have been a table.
        rows = f"{code}.iloc" if hasattr(arguments[name], "iloc") else f"{numpy}.asarray({code})"
        call.set(**{name: f"{rows}[{order}]"})


@ValidationSplit.rule(order=20, topic="the validation split")
def other_preparation(split: ValidationSplit) -> Iterator[Hypothesis]:
    """A trend also shifts the validation, but with its labels: shifting it back scores worse."""
    if split.validation.rows < _LEAST_ROWS:
        return
    of_validation = scales_of(split.validation.batches)
    for index, trained in scales_of(split.training.batches).items():
        scored = of_validation.get(index)
        if scored is None or scored.mean.shape != trained.mean.shape:
            continue
        varies = (trained.deviation > 0) & (scored.deviation > 0)
        if not varies.any() or (trained.has_only_integers and scored.has_only_integers):
            continue
        factor = np.where(varies, trained.deviation / scored.divisor, 1)
        ratio = np.exp(np.median(np.abs(np.log(factor[varies]))))
        shift = np.median((np.abs(scored.mean - trained.mean) / trained.divisor)[varies])
        if ratio < 1.8 and shift < 1:
            continue
        name, phrase = input_name(split.trace.predictor, trained.path)
        spreads = [
            f"{each.mean.mean():,.3g} ± {each.deviation.mean():,.3g}" for each in (scored, trained)
        ]
        message = (
            f"In validation{in_brackets(split.where)}, {phrase} is {spreads[0]}, and in training"
            f" {spreads[1]}. Prepare both in the same way, with the training data's statistics."
        )
        rescale = partial(_rescale_held_out, {index: (factor, trained.mean - scored.mean * factor)})
        change = Intervention("it scaled like the training data", of_data=rescale)
        experiment = Experiment(change, is_certain=ratio > 50, spoils_validation=True)
        yield hypothesis(SPLIT_SKEW, name, split.where, message, experiment)


def _rescale_held_out(changes: dict[int, Any], data: TrialData) -> TrialData:
    return replace(data, held_out=[rescaled(changes, batch) for batch in data.held_out])
