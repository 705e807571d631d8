"""`split_skew` and `split_leak`: validation data that is unlike the training data, or a part of it."""

import collections
import functools
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from workbench.capture.building import then
from workbench.capture.loops.batches import rows_in
from workbench.capture.origins import line_of
from workbench.capture.reading import callee
from workbench.capture.stages import Stage, linked
from workbench.questions.debug.worker.edits import NoEdit
from workbench.questions.debug.worker.findings import Where, in_brackets
from workbench.questions.debug.worker.inputs import input_name
from workbench.questions.debug.worker.learning import sample
from workbench.questions.debug.worker.learning.look import Head
from workbench.questions.debug.worker.learning.sample import DataSample, Sample
from workbench.questions.debug.worker.learning.scales import rescaled, scales_of
from workbench.questions.debug.worker.learning.suspicion import Suspicion
from workbench.questions.debug.worker.learning.trials import Remedy
from workbench.worker.editing.model import Edits
from workbench.worker.feed import is_arrays
from workbench.worker.setup import Setup

_LEAST_ROWS = 30
# Shares of the validation: in classes that training lacks, and in the wrong class.
_UNSEEN, _UNLIKE = 0.05, 0.6
_LEAKED = 0.15  # beyond the share of rows that repeat anyway
_SMALL_BUFFER = 100
_ARRAYS = np.ndarray | tf.Tensor | pd.DataFrame | pd.Series


def _place_of(setup: Setup) -> Where:
    x = (setup.own_validation or {}).get("x")
    stages = (
        [each for each in x.chain() if each.kind in {"take", "skip", "map"}]
        if isinstance(x, Stage)
        else []
    )
    return line_of(*(each.site for each in reversed(stages)), setup.workload.origins.fit)


def _classes(part: DataSample, head: Head) -> collections.Counter[int]:
    labels = np.concatenate(
        [each[head.label_place].reshape(-1, head.labels.shape[1]) for each in part.labels]
    )
    return collections.Counter(
        (labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1)).astype(int).tolist()
    )


def other_classes(
    setup: Setup, training: DataSample, validation: DataSample, heads: list[Head]
) -> Iterator[Suspicion]:
    for head in (
        heads
        if training.is_whole and validation.is_whole and validation.rows >= _LEAST_ROWS
        else ()
    ):
        if head.values.ndim > 2 or not (
            head.task == "classes" or (head.task == "binary" and head.labels.shape[1] == 1)
        ):
            continue
        known, judged = _classes(training, head), _classes(validation, head)
        gaps = {
            each: judged[each] / judged.total() - known[each] / known.total()
            for each in known | judged
        }
        unseen = [each for each, count in judged.most_common() if not known[each] and count >= 10]
        if (share := sum(gaps[each] for each in unseen)) >= _UNSEEN:
            named = ", ".join(map(str, sorted(unseen[:5]))) + (" and more" if unseen[5:] else "")
            evidence = f"Classes {named} are" if unseen[1:] else f"Class {named} is"
            evidence += (
                f" only in the validation data{in_brackets(_place_of(setup))}, with {share:.0%} of"
                " its rows."
            )
        elif sum(map(abs, gaps.values())) / 2 >= _UNLIKE or (
            len(judged) == 1 and max(gaps.values()) > 0.3
        ):
            most = max(gaps, key=gaps.__getitem__)
            shares = (
                f"{judged[most] / judged.total():.0%} of the validation"
                f" data{in_brackets(_place_of(setup))}"
            )
            evidence = (
                f"Class {most} is {shares}, and {known[most] / known.total():.0%} of the training"
                " data."
            )
        else:
            continue
        is_split = "validation_split" in setup.own_arguments
        advice = (
            "validation_split takes the last rows, before any shuffle. " * is_split
            + "Shuffle the rows once before you split them."
        )
        edit = functools.partial(_write_shuffled_rows, setup.own_arguments)
        remedy = (
            Remedy("the rows shuffled first", of_data=_split_anew)
            if _can_be_mixed(training, validation)
            else None
        )
        yield Suspicion(
            "split_skew",
            "validation",
            _place_of(setup),
            evidence,
            advice,
            edit,
            remedy,
            "nothing",
            True,
            head=head.place,
        )


def _write_shuffled_rows(arguments: dict[str, Any], edits: Edits) -> None:
    """Give `fit` its arrays in one random order, so that `validation_split` takes rows from all over."""
    if not (arguments.get("validation_split") and is_arrays(arguments["x"])):
        raise NoEdit("your own code splits the rows")
    program = edits.program
    names = [name for name in ("x", "y", "sample_weight") if arguments.get(name) is not None]
    call = program.fit_call()
    codes = {name: code for name in names if (code := call.get(name))}
    if len(codes) < len(names) or not all(isinstance(arguments[name], _ARRAYS) for name in names):
        raise NoEdit("fit does not get its inputs and labels as one array each")
    numpy, order = program.module("numpy"), program.unused_name("order")
    program.before_fit(f"{order} = {numpy}.random.default_rng(0).permutation(len({codes['x']}))")
    for name, code in codes.items():
        # The snapshot holds a table of floats as an array, so an array may have been a table.
        rows = f"{code}.iloc" if hasattr(arguments[name], "iloc") else f"{numpy}.asarray({code})"
        call.set(**{name: f"{rows}[{order}]"})


def _can_be_mixed(*parts: DataSample) -> bool:
    batches = [tf.nest.flatten(batch) for part in parts for batch in part.batches]
    are_dense = all(isinstance(each, tf.Tensor) for batch in batches for each in batch)
    return (
        are_dense
        and len({str([(each.shape[1:], each.dtype) for each in batch]) for batch in batches}) == 1
    )


def _split_anew(old: Sample) -> Sample:
    rows = tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *old.training, *old.held_out)
    order, size = (
        random.Random(0).sample(range(rows_in(rows)), rows_in(rows)),
        rows_in(old.training[0]),
    )
    batches = sample.cut(tf.nest.map_structure(lambda each: tf.gather(each, order), rows), size)
    return Sample(batches[: len(old.training)], batches[len(old.training) :] or batches[-1:])


def other_preparation(
    setup: Setup, training: DataSample, validation: DataSample, predictor: Any
) -> Iterator[Suspicion]:
    """A trend also shifts the validation, but with its labels, so that shifting it back makes the score worse."""
    known, judged = scales_of(training.batches), scales_of(validation.batches)
    for place in known.keys() & judged.keys() if validation.rows >= _LEAST_ROWS else ():
        old, new = known[place], judged[place]
        if (
            old.mean.shape != new.mean.shape
            or (old.is_whole and new.is_whole)
            or not (varies := (old.deviation > 0) & (new.deviation > 0)).any()
        ):
            continue
        factor = np.divide(old.deviation, new.deviation, out=np.ones_like(old.mean), where=varies)
        ratio, shift = (
            np.exp(np.median(np.abs(np.log(factor[varies])))),
            np.median((abs(new.mean - old.mean))[varies] / old.deviation[varies]),
        )
        if ratio < 1.8 and shift < 1:
            continue
        name, called = input_name(predictor, (0, *old.path))
        spreads = [f"{each.mean.mean():,.3g} ± {each.deviation.mean():,.3g}" for each in (new, old)]
        where, changes = _place_of(setup), {place: (factor, old.mean - new.mean * factor)}

        def like_training(data: Sample, changes: dict[int, Any] = changes) -> Sample:
            return replace(data, held_out=[rescaled(batch, changes) for batch in data.held_out])

        evidence = (
            f"In validation{in_brackets(where)}, {called} is {spreads[0]}, and in training"
            f" {spreads[1]}."
        )
        advice, remedy = (
            "Prepare both in the same way, with the training data's statistics.",
            Remedy("it scaled like the training data", of_data=like_training),
        )
        yield Suspicion(
            "split_skew",
            name,
            where,
            evidence,
            advice,
            remedy=remedy,
            is_plain=ratio > 50,
        )


def _cut_after_shuffle(x: Any) -> tuple[Stage, Stage] | None:
    """A `take` or `skip` on the main chain, and the shuffle before it."""
    chain = x.chain() if isinstance(x, Stage) else []
    shuffle = next((each for each in chain if each.kind == "shuffle"), None)
    cuts = (
        [each for each in chain[chain.index(shuffle) :] if each.kind in {"take", "skip"}]
        if shuffle
        else []
    )
    return (cuts[-1], shuffle) if shuffle and cuts else None


def leak(
    setup: Setup, training: DataSample, validation: DataSample, seconds: float
) -> Iterator[Suspicion]:
    where, name, cause = _place_of(setup), "validation", ""
    advice, edit = "Split the rows once, and train on none of the validation's.", None
    known, judged = training.digests, validation.digests
    repeated = sum(count for count in collections.Counter(known).values() if count > 1) / max(
        1, len(known)
    )
    cuts = [
        _cut_after_shuffle(each["x"])
        for each in (setup.own_arguments, setup.own_validation or {"x": None})
    ]
    if cuts[0] and cuts[1]:
        shuffle, between = cuts[1][1], cuts[1][0].chain()[len(cuts[1][1].chain()) :]
        if shuffle.arguments["reshuffle_each_iteration"] is False or any(
            each.kind == "cache" for each in between
        ):
            return  # the two share one order, which their copies do not
        # Before any augmentation.
        passes = [_digests_at(cut, seconds) for cut in (cuts[0][0], cuts[0][0], cuts[1][0])]
        repeated = sum(
            count for count in collections.Counter(passes[0]).values() if count > 1
        ) / max(1, len(passes[0]))
        known, judged, where, name = (
            passes[0] + passes[1],
            passes[2],
            line_of(shuffle.site) or where,
            "shuffle",
        )
        cause = (
            f" The shuffle{in_brackets(where)} comes before take and skip, and draws a new order"
            " for each pass."
        )
        advice = "Fix its order, and shuffle the training data again after the split."
        edit = functools.partial(_write_fixed_order, setup.own_arguments["x"], *cuts[0])
    seen = set(known)
    leaked = sum(digest in seen for digest in judged) / max(1, len(judged))
    if len(judged) >= _LEAST_ROWS and leaked - repeated >= _LEAKED:
        rows = f"{leaked:.0%} of the validation's rows{'' if cause else in_brackets(where)}"
        evidence = f"{rows} are also trained on, so its figures can flatter the model.{cause}"
        found = Suspicion("split_leak", name, where, evidence, advice, edit, is_plain=True)
        yield (
            replace(found, severity="warning") if not cause and seen == set(judged) else found
        )  # which one does knowingly


def _write_fixed_order(training: Stage, cut: Stage, shuffle: Stage, edits: Edits) -> None:
    shuffling, cutting = edits.program.call(shuffle.site), edits.program.call(cut.site)
    if not (
        shuffling
        and cutting
        and (callee(shuffling[1]), callee(cutting[1])) == ("shuffle", cut.kind)
    ):
        raise NoEdit("the shuffle and the split are not written out in your source")
    source, call = shuffling
    source.set_argument(call, "reshuffle_each_iteration", 2, "False")
    if shuffle.arguments["seed"] is None:
        source.set_argument(call, "seed", 1, "0")
    if not any(stage.kind == "shuffle" for stage in training.chain()[len(cut.chain()) :]):
        # Behind a batch or a map, a buffer of as many elements may hold far more memory.
        between = cut.chain()[len(shuffle.chain()) :]
        size = shuffle.arguments["buffer_size"]
        if any(stage.kind in {"batch", "map"} for stage in between):
            size = min(size, _SMALL_BUFFER)
        cutting[0].append(cutting[1], f".shuffle({size})")


def _digests_at(cut: Stage, seconds: float) -> list[int]:
    chain = cut.chain()
    batched = (
        linked(chain)
        if any(each.kind == "batch" for each in chain)
        else then(cut, "ragged_batch", batch_size=256)
    )
    return sample.read({"x": batched, "shuffle": False}, seconds, 0).digests
