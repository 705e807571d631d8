"""Compute the outputs of a model's frozen part, its features, for all the data.

`FeatureCode` writes the code for that. A worker runs this code, and `code` pastes it.
"""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.building import build, to_stage
from workbench.capture.describe import training_rows
from workbench.capture.stages import ONE_TO_ONE, Stage, batch_stages, without
from workbench.worker.feed import batch_size_of, examples_in, first_batches, is_arrays
from workbench.worker.pipeline.variation import why_examples_vary
from workbench.worker.restored import Restored
from workbench.worker.rewrites.proof import Namespace, Unproven, evaluate, run_code
from workbench.worker.validation import chosen_rows

KEY = "precomputed"  # a worker's model takes {KEY: features} as well as its usual inputs
_SAMPLE_SECONDS = 0.8
_COUNTING_SECONDS = 3.0
_SELECTING = {"take", "skip", "shard", "take_while"}
_DEFINITIONS = """\
extract = tf.function(frozen, autograph=False)

def extracted(data):
    run = extract.get_concrete_function(data.element_spec[0])
    return (tf.nest.map_structure(np.asarray, (run(x), *rest)) for x, *rest in data)

def precomputed({parameters}):
    batches = extracted(data.unbatch(){take}.batch({size}))
    arrays = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)
{unshuffling}    return tf.data.Dataset.from_tensor_slices(arrays)

"""
_UNSHUFFLING = """\
    if shuffle:  # undo this pass's shuffle, so that the same seed gives the same order as before
        places = tf.data.Dataset.range(len(tf.nest.flatten(arrays)[0]))
        order = np.argsort(places.shuffle(*shuffle).batch(len(places)).get_single_element())
        arrays = tf.nest.map_structure(lambda part: part[order], arrays)
"""


@dataclass(frozen=True)
class Layout:
    """How one pass over the data becomes an epoch."""

    examples: int
    batch_size: int
    is_arrays: bool = False
    repeats: bool = False
    shuffle_buffer: int | None = None
    seed: int | None = None
    # The pipeline has one shuffle, with a seed, so the order of its epochs can be repeated.
    keeps_order: bool = False

    @property
    def epoch_code(self) -> str:
        """The calls that turn a dataset of examples into the epoch's batches."""
        code = ""
        if self.shuffle_buffer:
            seed = "" if self.seed is None else f", seed={self.seed}"
            code += f".shuffle({self.shuffle_buffer}{seed})"
        if self.repeats:
            code += ".repeat()"
        return f"{code}.batch({self.batch_size})"


def layout_of(arguments: Namespace, what: str, changing: Mapping[str, str]) -> Layout:
    """Return the layout of the data, or raise Unproven unless every epoch has the same examples.

    `what` is "training" or "validation".
    """
    x = arguments["x"]
    size = batch_size_of(arguments)
    if is_arrays(x) and size:
        return Layout(training_rows(arguments), size, is_arrays=True)
    if not isinstance(x, Stage):
        raise Unproven(
            f"the {what} data is Python code, which may give other examples in each epoch"
        )
    if not size:
        raise Unproven(f"no single batch stage sets the size of the {what} batches")
    if reason := why_examples_vary(x, changing):
        raise Unproven(f"{reason}, so the frozen layers get other inputs in each epoch")
    shuffles = list(filter(_reshuffles, x.walk()))
    repeats = [stage for stage in x.walk() if stage.kind == "repeat"]
    for stage in x.walk():
        if stage.kind in _SELECTING and _follows(stage, shuffles + repeats):
            raise Unproven(
                f"the {stage.kind} after a shuffle or a repeat picks other {what} examples in each"
                " epoch"
            )
    mixes_passes = any(_follows(shuffle, repeats) for shuffle in shuffles)
    if mixes_passes or any(stage.arguments["count"] not in {None, -1} for stage in repeats):
        raise Unproven(f"the {what} data repeats in a way that does not keep its passes apart")
    examples = _count_examples(x, size, what)
    if not shuffles:
        return Layout(examples, size, repeats=bool(repeats))
    return Layout(
        examples,
        size,
        repeats=bool(repeats),
        shuffle_buffer=min(examples, max(_buffered_examples(each, size) for each in shuffles)),
        seed=shuffles[-1].arguments["seed"],
        keeps_order=len(shuffles) == 1 and _can_be_undone(shuffles[0], x),
    )


def _reshuffles(stage: Stage) -> bool:
    return stage.kind == "shuffle" and stage.arguments["reshuffle_each_iteration"] is not False


def _follows(stage: Stage, others: list[Stage]) -> bool:
    return any(earlier in others for earlier in stage.walk())


def _count_examples(pipeline: Stage, size: int, what: str) -> int:
    one_pass = without(pipeline, "repeat").rewritten(
        lambda stage: stage.changed(drop_remainder=False) if stage.kind == "batch" else stage
    )
    examples = examples_in({"x": one_pass}, size, _COUNTING_SECONDS)
    if not examples:
        raise Unproven(
            f"the {what} data could not be counted, so its features may not fit in memory"
        )
    drops = any(stage.arguments.get("drop_remainder") for stage in batch_stages(pipeline))
    if drops and examples % size:
        raise Unproven(f"drop_remainder would keep some {what} examples out of every epoch")
    return examples


def _buffered_examples(shuffle: Stage, batch_size: int) -> Any:
    elements = shuffle.arguments["buffer_size"]
    if elements <= 0:  # all of the data
        return math.inf
    return elements * batch_size if batch_stages(shuffle) else elements


def _can_be_undone(shuffle: Stage, pipeline: Stage) -> bool:
    """Return whether it has a seed, and orders the very examples that the pipeline gives."""
    chain = pipeline.chain()
    if shuffle.arguments["seed"] is None or shuffle not in chain:
        return False
    later = [stage.kind for stage in chain[chain.index(shuffle) + 1 :]]
    return [kind for kind in later if kind not in {*ONE_TO_ONE, "repeat"}] == ["batch"]


@dataclass(frozen=True)
class FeatureCode:
    """The code that turns the training and the validation data into features."""

    batch_size: int  # for the frozen part
    layouts: list[Layout]  # the training's, and the validation's if there is one

    @property
    def definitions(self) -> str:
        """Given `frozen`, these lines define `precomputed`. Arrays need none."""
        if all(layout.is_arrays for layout in self.layouts):
            return ""
        parameters = "data"
        take = unshuffling = ""
        if any(layout.repeats for layout in self.layouts):
            parameters += ", count=-1"
            take = ".take(count)"
        if any(layout.keeps_order for layout in self.layouts):
            parameters += ", shuffle=None"
            unshuffling = _UNSHUFFLING
        return _DEFINITIONS.format(
            parameters=parameters, take=take, size=self.batch_size, unshuffling=unshuffling
        )

    def arguments(self, data: str, layout: Layout) -> str:
        """Return those of `frozen.predict` for arrays, and of `precomputed` for a pipeline."""
        if layout.is_arrays:
            return f"{data}, batch_size={self.batch_size}, verbose=0"
        if layout.repeats:
            data += f", {layout.examples}"
        if layout.keeps_order:
            data += f", shuffle=({layout.shuffle_buffer}, {layout.seed})"
        return data


class Extractor:
    """Runs a `FeatureCode` in a worker.

    A burst stops it after about a second, repeats that sample, and scales time and memory up.
    """

    def __init__(self, code: FeatureCode, frozen: Any, target: Restored) -> None:
        self._code = code
        self._frozen = frozen
        self._readback = target.readback
        self._needs_all = target.needs_all_data
        self._names = run_code(code.definitions, {"frozen": lambda x: {KEY: frozen(x)}})
        self._extracted: Any = self._names.get("extracted")
        self._names["extracted"] = self._extracted_in_time

    def with_features(self, arguments: Namespace, layout: Layout) -> Namespace:
        """Return the arguments of `fit` or `evaluate` with features in the place of the inputs."""
        started = time.perf_counter()
        self._batch_ends: list[float] = []
        self._was_stopped = False
        if layout.is_arrays:
            features = self._predict(arguments["x"], layout)
            count = len(tf.nest.flatten(features)[0])
            example_bytes = bytes_in(features) / count
            changed = chosen_rows({"x": {KEY: features}}, np.arange(layout.examples) % count)
        else:
            rows = self._precompute(arguments["x"], layout)
            count = len(rows)
            example_bytes = bytes_in(next(iter(rows)))
            if count < layout.examples and not self._needs_all:
                rows = rows.repeat().take(layout.examples)
            changed = {"x": to_stage(evaluate("rows" + layout.epoch_code, rows=rows))}
        self._readback.preparing += time.perf_counter() - started
        if self._was_stopped and count < layout.examples:
            self._scale_up(layout, count, example_bytes)
        return arguments | changed

    def _predict(self, x: Any, layout: Layout) -> Any:
        def after_batch(batch: int, logs: object) -> None:
            self._frozen.stop_predicting = self._is_time_up()

        clock = keras.callbacks.LambdaCallback(on_predict_batch_end=after_batch)
        call = f"frozen.predict({self._code.arguments('x', layout)}, callbacks=[clock])"
        return evaluate(call, frozen=self._frozen, x=x, clock=clock)

    def _precompute(self, pipeline: Stage, layout: Layout) -> Any:
        # Each pass moves a shuffle on, and only its first pass can be undone. So these are copies.
        fresh = pipeline.rewritten(lambda stage: stage.changed() if _reshuffles(stage) else stage)
        data = build(fresh) if self._needs_all else first_batches({"x": pipeline})
        call = f"precomputed({self._code.arguments('data', layout)})"
        try:
            return evaluate(call, precomputed=self._names["precomputed"], data=data)
        except tf.errors.OpError as error:
            # The user's data has failed. With generated code in its traceback, it would be our bug.
            innermost = error.__traceback__
            while innermost and innermost.tb_next:
                innermost = innermost.tb_next
            raise error.with_traceback(innermost) from None

    def _extracted_in_time(self, data: Any) -> Iterator[Any]:
        for batch in self._extracted(data):
            yield batch
            if self._is_time_up():
                return

    def _is_time_up(self) -> bool:
        """Note the end of a batch. The clock starts after the first, which includes the trace."""
        ends = self._batch_ends
        ends.append(time.perf_counter())
        has_sample = len(ends) > 2 and ends[-1] - ends[0] > _SAMPLE_SECONDS
        self._was_stopped = has_sample and not self._needs_all
        return self._was_stopped

    def _scale_up(self, layout: Layout, count: int, example_bytes: float) -> None:
        missing = layout.examples - count
        batch_seconds = float(np.diff(self._batch_ends).mean())
        self._readback.preparing += math.ceil(missing / self._code.batch_size) * batch_seconds
        if layout is self._code.layouts[0]:  # the training data
            self._readback.extra_buffer_memory += round(example_bytes * missing)
            self._readback.label(
                "extrapolated",
                f"Features were computed for {count:,} of {layout.examples:,} examples; time and"
                " memory are scaled up.",
            )


def bytes_in(tensors: Any) -> int:
    return sum(np.asarray(part).nbytes for part in keras.tree.flatten(tensors))
