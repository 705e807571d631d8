"""Choose each layer's bit width: few bits where the layer tolerates them, and more where it is sensitive."""

import bisect
import functools
from collections.abc import Callable
from typing import Any

from workbench.questions.compress.worker.evaluator import distance, predictions
from workbench.questions.compress.worker.examples import Examples
from workbench.questions.compress.worker.litert import Converter, divides_into_blocks
from workbench.questions.compress.worker.runtimes import in_litert


class BitWidthSearch:
    """Its choices are made on training data, so that the metric on the validation data stays a fair test of them."""

    def __init__(
        self, converter: Converter, examples: Examples, on_progress: Callable[[], None]
    ) -> None:
        self._converter, self._examples, self._on_progress = converter, examples, on_progress

    def _output_error(self, converted: bytes) -> float:
        self._on_progress()
        outputs = predictions(in_litert(converted, self._examples.names), self._examples.training)
        return distance(outputs, self._examples.training_reference)

    @functools.cached_property
    def int4(self) -> tuple[bytes, bool]:
        """The better INT4 file, with a scale for each channel or for each block, and whether it uses blocks."""
        bits = dict.fromkeys(self._converter.quantizable, 4)
        choices = [False, True] if any(map(divides_into_blocks, bits)) else [False]
        files = ((self._converter.with_bits(bits, in_blocks), in_blocks) for in_blocks in choices)
        return min(files, key=lambda file: self._output_error(file[0]))

    def mixed(
        self, narrow: int, is_good: Callable[[bytes], bool]
    ) -> tuple[bytes, list[Any]] | None:
        """A good file that widens the fewest of the most sensitive layers, and those layers.

        None if all must be.
        """
        layers, in_blocks = self._converter.quantizable, narrow == 4 and self.int4[1]
        alone = {
            layer: self._output_error(self._converter.with_bits({layer: narrow}, in_blocks))
            for layer in layers
        }
        # A small layer goes first among equals, since it costs fewer bytes to widen.
        ranked = sorted(layers, key=lambda layer: -alone[layer] / layer.count_params() ** 0.5)

        @functools.cache
        def widened(count: int) -> bytes:
            self._on_progress()
            wider = dict.fromkeys(ranked[:count], 8) if narrow == 4 else {}
            return self._converter.with_bits(
                dict.fromkeys(ranked[count:], narrow) | wider, in_blocks
            )

        count = 1 + bisect.bisect_left(
            range(1, len(layers)), True, key=lambda count: is_good(widened(count))
        )
        return (widened(count), ranked[:count]) if count < len(layers) else None
