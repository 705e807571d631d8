"""LiteRT files: converted by TensorFlow, and quantized by it or by ai-edge-quantizer."""

import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from workbench.capture.state import listed
from workbench.compat import optional
from workbench.compat.interfaces import ModelLike
from workbench.errors import WorkloadError
from workbench.questions.compress.worker import exporting, litert_file
from workbench.questions.compress.worker.examples import Examples
from workbench.questions.compress.worker.runtimes import in_litert
from workbench.worker import explain

BLOCK = 32


class Converter:
    def __init__(self, model: ModelLike, examples: Examples, folder: Path) -> None:
        self.model = model
        self._examples = examples
        self._folder = folder

    def float32(self) -> bytes:
        if isinstance(self._first_conversion, WorkloadError):
            raise self._first_conversion
        return self._first_conversion

    @functools.cached_property
    def _first_conversion(self) -> bytes | WorkloadError:
        """Try any batch size first, and then the fixed batch of 1 that recurrent layers need."""
        optional.litert()
        for batch in (None, 1):
            self.takes_batches = batch is None
            self._saved = self._folder / f"converted-{batch}"
            try:
                exporting.write_saved_model(self.model, self._examples, self._saved, batch)
                converted: bytes = self._converter().convert()
                in_litert(converted, self._examples.names)(self._examples.batch(2))
                return converted
            except Exception as error:
                if explain.out_of_memory(error) or explain.is_internal(error):
                    raise
                refusal = self._refusal(error)
                if "TensorList" not in str(error) and _missing_operations(error):
                    break
        return refusal

    def _refusal(self, error: Exception) -> WorkloadError:
        lines = [line for line in str(error).splitlines() if "error:" in line]
        layers = exporting.layers_named_in("\n".join(lines) or str(error), self.model)
        where = "the model"
        if layers:
            noun = "layers" if len(layers) > 1 else "layer"
            where = f"the {noun} {listed([layer.name for layer in layers])}"
        if operations := _missing_operations(error):
            problem = f"LiteRT has no operation {', '.join(operations[:3])}, which is in {where}."
        else:
            problem = f"LiteRT cannot run {where}. {explain.located(error)}"
        return WorkloadError(f"{problem} Move that work out of the model, or ship tf_function.")

    def _converter(self) -> Any:
        return tf.lite.TFLiteConverter.from_saved_model(str(self._saved))

    def _optimizing(self) -> Any:
        self.float32()
        converter = self._converter()
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        return converter

    def float16(self) -> bytes:
        converter = self._optimizing()
        converter.target_spec.supported_types = [tf.float16]
        return bytes(converter.convert())

    def int8_dynamic(self) -> bytes:
        """Quantize with TensorFlow's converter, or with the quantizer if that spares every layer.

        The converter spares small layers.
        """
        converted = bytes(self._optimizing().convert())
        if litert_file.has_width(converted, 8) or not self.quantizable:
            return converted
        return self.with_bits(dict.fromkeys(self.quantizable, 8))

    def int8_full(self) -> bytes:
        """Quantize the activations too, calibrated on training data.

        Inputs and outputs keep their types, so it is called like the others.
        """

        def calibration() -> Iterator[dict[str, Any]]:
            for piece in self._examples.training:
                for row in range(len(piece)):
                    example = [array[row : row + 1] for array in piece.inputs]
                    yield dict(zip(self._examples.names, example, strict=True))

        converter = self._optimizing()
        converter.representative_dataset = calibration
        return bytes(converter.convert())

    def with_bits(self, bits: Mapping[Any, int], in_blocks: bool = False) -> bytes:
        """Quantize only these layers' weights, to 4 or 8 bits.

        An operation that does not support 4 bits gets 8.
        """
        if not bits:  # the quantizer refuses an empty recipe
            return self.float32()
        quantizer = optional.quantizer("quantizer").Quantizer(bytearray(self.float32()))
        qtyping = optional.quantizer("qtyping")
        every = qtyping.TFLOperationName.ALL_SUPPORTED
        operations = litert_file.weighted_operations(self.float32(), self.model)
        for layer, width in bits.items():
            # The last rule that an operation supports wins. Each rule needs a distinct pattern,
            # hence the groups.
            pattern = "|".join(
                f"^{re.escape(op.scope)};" for op in operations if layer in op.layers
            )
            quantizer.add_dynamic_config(pattern, every, 8)
            if width == 4:
                quantizer.add_dynamic_config(f"(?:{pattern})", every, 4)
            if width == 4 and in_blocks and divides_into_blocks(layer):
                blocks = qtyping.QuantGranularity.BLOCKWISE_32
                quantizer.add_dynamic_config(f"(?:(?:{pattern}))", every, 4, blocks)
        result = quantizer.quantize(enable_progress_bar=False, enable_progress_report=False)
        return bytes(result.quantized_model)

    @functools.cached_property
    def quantizable(self) -> list[Any]:
        """The layers with a matrix of weights."""
        present = litert_file.layer_bits(self.float32(), self.model)
        return [
            layer
            for layer in exporting.parts_of(self.model)
            if layer.name in present and litert_file.matrix_sizes(layer)
        ]


def _missing_operations(error: Exception) -> list[str]:
    return list(dict.fromkeys(re.findall(r"'tf\.(\w+)' op", str(error))))


def divides_into_blocks(layer: Any) -> bool:
    return isinstance(layer, keras.layers.Dense) and layer.kernel.shape[0] % BLOCK == 0
