"""The batches of a real training.

Each pass over the data depends only on a seed, so it can resume at any batch.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from workbench.capture.generators import GeneratorCall
from workbench.compat import keras_private
from workbench.questions.fit.worker.shared import SharedState
from workbench.worker.feed import is_arrays
from workbench.worker.pipeline.seeding import for_pass, mixed, seeded, shared_randomness
from workbench.worker.setup import Setup


class Stream:
    def __init__(self, setup: Setup, seed: int, shared: SharedState) -> None:
        self._setup = setup
        self._seed = seed
        self._shared = shared
        self._pipeline = setup.pipeline and seeded(setup.pipeline, seed)
        self._source = setup.arguments["x"]
        self._open_pass: int | None = None
        self._dataset: Any = None
        self.iterator: Any = None
        self.length: int | None = None  # batches in a pass, if that is known

    @property
    def is_endless(self) -> bool:
        return bool(self._dataset.cardinality() == tf.data.INFINITE_CARDINALITY)

    def spec(self) -> Any:
        return self._make(0).element_spec

    def open(self, number: int) -> None:
        """Get ready for the pass with this number, unless it is open already.

        Nothing is read yet, since callbacks may still change the data.
        """
        if number == self._open_pass:
            return
        self._open_pass = number
        self.iterator = None
        self._dataset = self._make(number)
        self.length = max(0, int(self._dataset.cardinality())) or None

    def start(self, skip: int, on_skip: Callable[[], object]) -> None:
        """Start to read the open pass, after its first `skip` batches."""
        strategy = self._setup.model.distribute_strategy
        self.iterator = iter(strategy.experimental_distribute_dataset(self._dataset))
        # The batches are read and dropped, since `skip` would not draw their random numbers.
        for _ in range(skip):
            self.iterator.get_next_as_optional()
            on_skip()

    def replay(self, epochs: range, is_first: bool) -> None:
        """Call the hooks of earlier epochs again, since a PyDataset's order can depend on them."""
        if is_first:  # Keras ends an empty epoch before its first
            self.call_hook("on_epoch_end", -1)
        for epoch in epochs:
            self.call_hook("on_epoch_begin", epoch)
            self.call_hook("on_epoch_end", epoch)

    def call_hook(self, name: str, epoch: int) -> None:
        if isinstance(self._source, keras.utils.PyDataset):
            with shared_randomness(mixed(self._seed, epoch, name), self._setup.model, False):
                getattr(self._source, name)()

    def _make(self, number: int) -> Any:
        setup = self._setup
        arguments = setup.arguments | {"passes": number}
        never_changes = is_arrays(self._source) and not arguments.get("shuffle", True)
        if never_changes and self._dataset is not None:
            return self._dataset
        seed = mixed(self._seed, number)
        with (
            shared_randomness(seed, setup.model, seed_graphs=not self._pipeline),
            self._shared.as_first_traced(),
        ):
            if isinstance(self._source, GeneratorCall):
                arguments["x"] = self._source.start()
            pipeline = self._pipeline and for_pass(self._pipeline, seed)
            return keras_private.batches(setup.strategy.feed(arguments, pipeline))
