"""One task's model and batches in `scale`.

The batches are in memory, so a step is compute and communication alone.
"""

import functools
import itertools
import time
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import tensorflow as tf

from workbench.capture.state import variables_of
from workbench.compat import keras_private
from workbench.errors import WorkloadError
from workbench.questions.scale.calls import TurnRequest
from workbench.worker.activations import size
from workbench.worker.feed import EMPTY, for_fit, rows
from workbench.worker.pipeline.seeding import mixed, seeded, shared_randomness
from workbench.worker.setup import Setup
from workbench.worker.strategies.link import Link
from workbench.worker.strategies.sharding import in_fixed_order
from workbench.worker.strategies.split_step import SplitStep

_HELD_BYTES = 100_000_000


class Replica:
    def __init__(self, setup: Setup, link: Link, held: int) -> None:
        self._workers = len(link.everyone) - 1
        self._worker = link.rank - 1  # -1 in the server
        self._synchronise = setup.devices.synchronise
        with shared_randomness(1, setup.model, seed_graphs=not setup.pipeline):
            pipeline = setup.pipeline
            if pipeline:
                pipeline = in_fixed_order(seeded(pipeline, 1), random_in_order=True)
            dataset = keras_private.batches(for_fit(setup.arguments, pipeline))
            self._batches = _first_batches(dataset, held)
        self.rows = [int(rows(batch)) for batch in self._batches]
        self.split = SplitStep(setup.model, dataset.element_spec)
        self.split.trace(max(0, self._worker))
        self._traced = functools.cache(self._trace)
        variables = list(itertools.chain(*variables_of(setup.model).values()))
        self._at_start = [(variable, variable.numpy()) for variable in variables]
        self._seeds = list(filter(keras_private.is_seed, variables))
        self._compute_times: list[float] = []
        self._update_times: list[float] = []

    def take_times(self) -> tuple[float, float]:
        """Return the mean seconds of the gradients and of an update, since the last call."""
        means = fmean(self._compute_times or [0]), fmean(self._update_times or [0])
        self._compute_times.clear()
        self._update_times.clear()
        return means

    def start_over(self) -> None:
        for variable, value in self._at_start:
            variable.assign(value)

    def examples(self, round_: int, shards: Iterable[int] = ()) -> int:
        """Return the examples that these shards have in a round. The default is all shards."""
        shards = shards or range(self._workers)
        return sum(self.rows[self._batch_index(shard, round_)] for shard in shards)

    def gradients(self, request: TurnRequest, round_: int) -> dict[int, Any]:
        """Return the gradient of each of this worker's shards in a round, times its rows."""
        started = time.perf_counter()
        shards = tuple(request.scheme.shards(self._worker))
        batches = [self._batches[self._batch_index(shard, round_)] for shard in shards]
        traced = self._traced(shards, request.scheme.name == "coded")
        found: dict[int, Any] = traced(batches, mixed(round_))
        self._synchronise()
        self._compute_times.append(time.perf_counter() - started)
        if self._worker == self._workers - 1:
            time.sleep(request.straggler)
        return found

    def update(self, gradient: Any) -> None:
        started = time.perf_counter()
        self.split.compiled_apply(gradient)
        self._synchronise()
        self._update_times.append(time.perf_counter() - started)

    def _batch_index(self, shard: int, round_: int) -> int:
        return (round_ * self._workers + shard) % len(self._batches)

    def _trace(self, shards: tuple[int, ...], _is_coded: bool) -> Any:
        # Under some schemes workers take unequal numbers of steps, so random draws must not depend
        # on earlier steps. Keras's generators are seeded by the round. TensorFlow's keep their
        # state in the function, so "coded" gets a function of its own.
        def gradients(batches: list[Any], seed: Any) -> Any:
            for index, state in enumerate(self._seeds):
                state.assign(tf.stack([seed + index, 0]))
            return self.split.gradients(dict(zip(shards, batches, strict=True)))[0]

        signature = [[self.split.spec] * len(shards), tf.TensorSpec([], tf.int32)]
        return tf.function(gradients, autograph=False, input_signature=signature)


def _first_batches(dataset: Any, most: int) -> list[Any]:
    batches = []
    held = 0
    for batch in dataset.take(most):
        batches.append(batch)
        held += sum(map(size, tf.nest.flatten(batch, expand_composites=True)))
        if held > _HELD_BYTES:
            break
    if not batches:
        raise WorkloadError(EMPTY)
    return batches
