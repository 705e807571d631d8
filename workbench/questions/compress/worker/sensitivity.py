"""Choose each layer's bit width: few bits where it tolerates them, more where it is sensitive."""

import bisect
import functools
from collections.abc import Callable
from typing import Any

from workbench.errors import WorkloadError
from workbench.questions.compress.worker.evaluator import Predict, distance, predictions
from workbench.questions.compress.worker.examples import Examples
from workbench.questions.compress.worker.litert import Converter, divides_into_blocks
from workbench.questions.compress.worker.runtimes import in_litert


class BitWidthSearch:
    """It ranks layers on training data, so that the validation metric stays a fair test."""

    def __init__(
        self, converter: Converter, examples: Examples, on_progress: Callable[[], None]
    ) -> None:
        self._converter = converter
        self._examples = examples
        self._on_progress = on_progress

    def _load(self, converted: bytes) -> Predict:
        self._on_progress()
        return in_litert(converted, self._examples.names)

    def _output_error(self, converted: bytes) -> float:
        outputs = predictions(self._load(converted), self._examples.training)
        return distance(outputs, self._examples.training_reference)

    @functools.cached_property
    def int4(self) -> tuple[bytes, bool]:
        """The better INT4 file, and whether it has a scale for each block or for each channel."""
        bits = dict.fromkeys(self._converter.quantizable, 4)
        by_channel = self._converter.with_bits(bits)
        if any(map(divides_into_blocks, bits)):
            in_blocks = self._converter.with_bits(bits, in_blocks=True)
            if self._output_error(in_blocks) < self._output_error(by_channel):
                return in_blocks, True
        return by_channel, False

    def mixed(self, narrow: int, is_good: Callable[[Predict], bool]) -> tuple[bytes, list[Any]]:
        """Return a good file that widens the fewest of the most sensitive layers, and those."""
        in_blocks = narrow == 4 and self.int4[1]

        def sensitivity(layer: Any) -> Any:
            error = self._output_error(self._converter.with_bits({layer: narrow}, in_blocks))
            # A small layer goes first among equals, since it costs fewer bytes to widen.
            return error / layer.count_params() ** 0.5

        ranked = sorted(self._converter.quantizable, key=sensitivity, reverse=True)

        @functools.cache
        def widened(count: int) -> bytes:
            bits = dict.fromkeys(ranked[count:], narrow)
            if narrow == 4:
                bits |= dict.fromkeys(ranked[:count], 8)
            return self._converter.with_bits(bits, in_blocks)

        count = bisect.bisect_left(
            range(len(ranked)), True, lo=1, key=lambda count: is_good(self._load(widened(count)))
        )
        if count >= len(ranked):
            raise WorkloadError(
                f"No layer can stay at {narrow} bits within the tolerance. Take a wider variant."
            )
        return widened(count), ranked[:count]
