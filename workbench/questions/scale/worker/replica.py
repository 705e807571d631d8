"""One task's model and batches in `scale`.

The batches are in memory, so a step is compute and communication alone.
"""

import functools
import time
from collections.abc import Iterable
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
        self._model, self._workers, self._worker = (
            setup.model,
            len(link.everyone) - 1,
            link.rank - 1,
        )
        self._synchronise = setup.devices.synchronise
        with shared_randomness(1, self._model, seed_graphs=not setup.pipeline):
            pipeline = setup.pipeline and in_fixed_order(
                seeded(setup.pipeline, 1), random_in_order=True
            )
            dataset = keras_private.batches(for_fit(setup.arguments, pipeline))
            self._batches = _first_batches(dataset, held)
        self.rows = [int(rows(batch)) for batch in self._batches]
        self.split = SplitStep(self._model, dataset.element_spec)
        self.split.trace(max(0, self._worker))
        self._apply = tf.function(
            self.split.apply, autograph=False, jit_compile=bool(self._model.jit_compile)
        )
        self._traced = functools.cache(self._trace)
        self._state = [variable for part in variables_of(self._model).values() for variable in part]
        self._at_start = [variable.numpy() for variable in self._state]
        self._seeds = list(filter(keras_private.is_seed, self._state))
        self._compute_times: list[float] = []
        self._update_times: list[float] = []

    @property
    def compute_seconds(self) -> float:
        return sum(self._compute_times) / max(1, len(self._compute_times))

    @property
    def update_seconds(self) -> float:
        return sum(self._update_times) / max(1, len(self._update_times))

    def reset_clocks(self) -> None:
        self._compute_times, self._update_times = [], []

    def start_over(self) -> None:
        for variable, value in zip(self._state, self._at_start, strict=True):
            variable.assign(value)

    def examples(self, shards: Iterable[int], round_: int) -> int:
        return sum(self.rows[self._batch_index(shard, round_)] for shard in shards)

    def gradients(self, request: TurnRequest, round_: int) -> dict[int, Any]:
        """The gradient of each shard that this worker holds in that round, multiplied by the shard's rows."""
        started, shards = time.perf_counter(), tuple(request.scheme.shards(self._worker))
        batches = [self._batches[self._batch_index(shard, round_)] for shard in shards]
        found: dict[int, Any] = self._traced(shards, request.scheme.name == "coded")(
            batches, mixed(round_)
        )
        self._synchronise()
        self._compute_times.append(time.perf_counter() - started)
        time.sleep(request.straggler if self._worker == self._workers - 1 else 0)
        return found

    def update(self, gradient: Any) -> None:
        started = time.perf_counter()
        self._apply(gradient)
        self._synchronise()
        self._update_times.append(time.perf_counter() - started)

    def _batch_index(self, shard: int, round_: int) -> int:
        return (round_ * self._workers + shard) % len(self._batches)

    def _trace(self, shards: tuple[int, ...], _is_coded: bool) -> Any:
        # Under some schemes workers take unequal numbers of steps, so random draws must not depend
        # on earlier steps.
        # Keras's generators are seeded by the round. TensorFlow's keep state in the function, so
        # "coded" gets its own.
        def gradients(batches: list[Any], seed: Any) -> Any:
            for index, state in enumerate(self._seeds):
                state.assign(tf.stack([seed + index, 0]))
            return self.split.gradients(dict(zip(shards, batches, strict=True)))[0]

        signature = [[self.split.spec] * len(shards), tf.TensorSpec([], tf.int32)]
        return tf.function(gradients, autograph=False, input_signature=signature)


def _first_batches(dataset: Any, most: int) -> list[Any]:
    batches, held = [], 0
    for batch in dataset.take(most):
        batches.append(batch)
        held += sum(map(size, tf.nest.flatten(batch, expand_composites=True)))
        if held > _HELD_BYTES:
            break
    if not batches:
        raise WorkloadError(EMPTY)
    return batches
