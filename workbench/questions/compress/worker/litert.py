"""LiteRT files: converted by TensorFlow, and quantized by it or by ai-edge-quantizer."""

import functools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.compat import optional
from workbench.errors import WorkloadError
from workbench.questions.compress.worker import exporting
from workbench.questions.compress.worker.examples import Examples
from workbench.questions.compress.worker.runtimes import in_litert
from workbench.worker import explain

BLOCK = 32


@dataclass
class _Weighted:
    """An operation of a LiteRT file that has a constant."""

    scope: str  # the names of its outputs
    layers: list[Any]
    size: int  # of its largest constant
    bits: int


class Converter:
    def __init__(self, model: Any, examples: Examples, folder: Path) -> None:
        self.model, self._examples, self._folder = model, examples, folder
        self.takes_batches = True
        self._float32: bytes | WorkloadError | None = None

    def float32(self) -> bytes:
        if self._float32 is None:
            self._float32 = self._first_conversion()
        if isinstance(self._float32, WorkloadError):
            raise self._float32
        return self._float32

    def _first_conversion(self) -> bytes | WorkloadError:
        """Try any batch size first, and then a fixed batch of 1, without which recurrent layers do not convert."""
        optional.litert()
        for batch in (None, 1):
            self.takes_batches, self._saved = batch is None, self._folder / f"converted-{batch}"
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
        named = ", ".join(f"`{layer.name}`" for layer in layers[:3])
        named += f" and {len(layers) - 3} more" if len(layers) > 3 else ""
        where = (
            f"the layers {named}"
            if len(layers) > 1
            else f"the layer {named}"
            if layers
            else "the model"
        )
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
        """TensorFlow's converter spares small layers.

        If that is all of them, the quantizer takes over.
        """
        converted = bytes(self._optimizing().convert())
        if 8 in self.widths(converted) or not self.quantizable:
            return converted
        return self.with_bits(dict.fromkeys(self.quantizable, 8))

    def int8_full(self) -> bytes:
        """Calibrated on training data.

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
        quantizer, qtyping = optional.quantizer("quantizer"), optional.quantizer("qtyping")
        tool, grain = quantizer.Quantizer(bytearray(self.float32())), qtyping.QuantGranularity
        every = qtyping.TFLOperationName.ALL_SUPPORTED
        weighted = self._weighted(self.float32())
        for layer, width in bits.items():
            # The last rule that an operation supports wins. Each rule needs a distinct pattern,
            # hence the groups.
            pattern = "|".join(f"^{re.escape(op.scope)};" for op in weighted if layer in op.layers)
            tool.add_dynamic_config(pattern, every, 8)
            if width == 4:
                tool.add_dynamic_config(f"(?:{pattern})", every, 4)
            if width == 4 and in_blocks and divides_into_blocks(layer):
                tool.add_dynamic_config(f"(?:(?:{pattern}))", every, 4, grain.BLOCKWISE_32)
        return bytes(
            tool.quantize(enable_progress_bar=False, enable_progress_report=False).quantized_model
        )

    @functools.cached_property
    def quantizable(self) -> list[Any]:
        """The layers with a matrix of weights."""
        present = self.bits(self.float32())
        return [
            layer
            for layer in exporting.parts_of(self.model)
            if layer.name in present and _matrices(layer)
        ]

    def bits(self, converted: bytes) -> dict[str, int]:
        """The width of each layer's largest weight, as the file holds it."""
        weighted, widths = self._weighted(converted), {}
        for layer in exporting.parts_of(self.model):
            if layer.weights and (
                own := [(op.size, op.bits) for op in weighted if layer in op.layers]
            ):
                widths[layer.name] = max(own)[1]
        return widths

    def widths(self, converted: bytes) -> set[int]:
        """The widths in bits that the file's operations have for their largest weights."""
        return {operation.bits for operation in self._weighted(converted)}

    def _weighted(self, converted: bytes) -> list[_Weighted]:
        types = _schema().TensorType
        widths = {
            types.FLOAT32: 32,
            types.FLOAT16: 16,
            types.INT8: 8,
            types.UINT8: 8,
            types.INT4: 4,
        }
        model, found = _schema().ModelT.InitFromPackedBuf(converted, 0), []
        for graph in model.subgraphs:
            widened = {
                op.outputs[0]: op.inputs[0] for op in graph.operators if _is_dequantize(model, op)
            }
            for op in (op for op in graph.operators if not _is_dequantize(model, op)):
                inputs = [
                    graph.tensors[widened.get(index, index)] for index in op.inputs if index >= 0
                ]
                if held := [
                    t for t in inputs if t.type in widths and _is_constant(model.buffers[t.buffer])
                ]:
                    size, bits = max(
                        (1 if t.shape is None else int(np.prod(t.shape)), widths[t.type])
                        for t in held
                    )
                    scope = ";".join(graph.tensors[index].name.decode() for index in op.outputs)
                    found.append(
                        _Weighted(scope, exporting.layers_named_in(scope, self.model), size, bits)
                    )
        # An operation that gives an output bears the output's name, so its layer is known by its
        # weight's size.
        for op in (op for op in found if not op.layers):
            seen = {layer for other in found for layer in other.layers}
            unseen = [layer for layer in exporting.parts_of(self.model) if layer not in seen]
            op.layers += [
                one for one in unseen if op.size in {math.prod(w.shape) for w in _matrices(one)}
            ][:1]
        return found


def _schema() -> Any:
    return optional.litert("schema_py_generated")


def _missing_operations(error: Exception) -> list[str]:
    return list(dict.fromkeys(re.findall(r"'tf\.(\w+)' op", str(error))))


def divides_into_blocks(layer: Any) -> bool:
    return isinstance(layer, keras.layers.Dense) and layer.kernel.shape[0] % BLOCK == 0


def _matrices(layer: Any) -> list[Any]:
    return [weight for weight in layer.weights if len(weight.shape) > 1]


def _is_dequantize(model: Any, op: Any) -> bool:
    code = model.operatorCodes[op.opcodeIndex]
    return bool(
        max(code.builtinCode, code.deprecatedBuiltinCode) == _schema().BuiltinOperator.DEQUANTIZE
    )


def _is_constant(buffer: Any) -> bool:
    return buffer.size > 1 or (buffer.data is not None and len(buffer.data) > 0)
