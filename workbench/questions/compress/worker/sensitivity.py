"""Narrow weights where a layer can take them, and wider ones where it cannot."""

import bisect
import functools
from collections.abc import Callable
from typing import Any

from workbench.questions.compress.worker.evaluator import distance, predictions
from workbench.questions.compress.worker.examples import Examples
from workbench.questions.compress.worker.litert import Converter, divides_into_blocks
from workbench.questions.compress.worker.runtimes import in_litert


class Narrowing:
    """Its choices are made on training data, so that the metric on the validation data stays a fair test of them."""

    def __init__(self, converter: Converter, examples: Examples, on_progress: Callable[[], None]) -> None:
        self._converter, self._examples, self._on_progress = converter, examples, on_progress

    def _damage(self, converted: bytes) -> float:
        self._on_progress()
        outputs = predictions(in_litert(converted, self._examples.names), self._examples.training)
        return distance(outputs, self._examples.training_reference)

    @functools.cached_property
    def int4(self) -> tuple[bytes, bool]:
        """The better of a scale for each channel and one for each block, and whether that is the latter."""
        bits = dict.fromkeys(self._converter.quantizable, 4)
        ways = [False, *[True] * any(map(divides_into_blocks, bits))]
        return min(
            ((self._converter.with_bits(bits, way), way) for way in ways), key=lambda made: self._damage(made[0])
        )

    def mixed(self, narrow: int, is_good: Callable[[bytes], bool]) -> tuple[bytes, list[Any]] | None:
        """With the fewest of the most sensitive layers one step wider, and those layers. None if it takes them all."""
        layers, in_blocks = self._converter.quantizable, narrow == 4 and self.int4[1]
        alone = {layer: self._damage(self._converter.with_bits({layer: narrow}, in_blocks)) for layer in layers}
        # A small layer goes first among equals, since it costs fewer bytes to widen.
        ranked = sorted(layers, key=lambda layer: -alone[layer] / layer.count_params() ** 0.5)

        @functools.cache
        def widened(count: int) -> bytes:
            self._on_progress()
            wider = dict.fromkeys(ranked[:count], 8) if narrow == 4 else {}
            return self._converter.with_bits(dict.fromkeys(ranked[count:], narrow) | wider, in_blocks)

        count = 1 + bisect.bisect_left(range(1, len(layers)), True, key=lambda count: is_good(widened(count)))
        return (widened(count), ranked[:count]) if count < len(layers) else None
