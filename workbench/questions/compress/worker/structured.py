"""Remove whole units and channels, so that the model that remains is really smaller."""

import math
from typing import Any

import keras
import numpy as np
from keras import layers
from scipy.cluster.hierarchy import DisjointSet

from workbench.compat import keras_private
from workbench.compat.interfaces import LayerLike, ModelLike

_FIXED = 0  # stands for every channel that must stay
_LEAST_UNITS = 8
_WIDTHS = {layers.Dense: "units", layers.Embedding: "output_dim"}
_WIDTHS |= dict.fromkeys((layers.Conv1D, layers.Conv2D, layers.Conv3D), "filters")
_JOINING = (
    layers.Add,
    layers.Subtract,
    layers.Multiply,
    layers.Average,
    layers.Maximum,
    layers.Minimum,
)
# Parts of the class names of layers that treat each channel alone.
_RESIZING = ("Pooling", "ZeroPadding", "UpSampling", "Cropping")
_BY_CHANNEL = (*_RESIZING, "Dropout", "ReLU", "ELU", "GaussianNoise", "Identity")


def narrowed(model: ModelLike, share: float) -> Any | None:
    """A new model without `share` of the units of each layer that can lose some.

    None if there is none.
    """
    nodes = keras_private.graph_nodes(model)
    if nodes is None:
        return None
    channels = _Channels(model, nodes)
    dropped, inner = channels.least_important(share), {}
    for layer in model.layers:
        if isinstance(layer, keras.Model) and (smaller := narrowed(layer, share)):
            inner[layer] = smaller
    if not dropped and not inner:
        return None
    copies = {layer: channels.narrowed(layer, dropped) for layer in channels.of_layer}
    clone = keras.models.clone_model(
        model, clone_function=lambda op: inner.get(op) or copies.get(op, [op])[0]
    )
    for layer, (copy, weights) in copies.items():
        copy.set_weights(weights)
        copy.trainable = layer.trainable
    return clone


class _Channels:
    """Gives every channel of every tensor a number, and joins the numbers that must be removed together."""

    def __init__(self, model: ModelLike, nodes: list[tuple[Any, list[Any], list[Any]]]) -> None:
        self._sets, self._of_tensor = DisjointSet([_FIXED]), dict[int, Any]()
        # The numbers that come in, and those that go out.
        self.of_layer: dict[Any, tuple[Any, Any]] = {}
        calls = [operation for operation, _, _ in nodes]
        for operation, inputs, outputs in nodes:
            incoming = [self._numbers(tensor) for tensor in inputs]
            alone = calls.count(operation) == 1 and len(outputs) == 1 and inputs
            outgoing = self._through(operation, incoming, inputs[0], outputs[0]) if alone else None
            if outgoing is None:
                self._keep(*incoming)
            else:
                self._of_tensor[id(outputs[0])] = outgoing
                self.of_layer[operation] = incoming[0], outgoing
        self._keep(*map(self._numbers, model.outputs))

    def _numbers(self, tensor: Any) -> Any:
        return self._of_tensor.get(id(tensor), np.full((tensor.shape or [0])[-1] or 0, _FIXED))

    def _keep(self, *numbers: Any) -> None:
        for number in np.concatenate([[_FIXED], *numbers]).astype(int):
            self._sets.merge(number, _FIXED)

    def _through(self, layer: LayerLike, incoming: list[Any], first: Any, output: Any) -> Any:
        """The numbers of the layer's output; None for a layer that is not understood."""
        kind = type(layer)
        config = layer.get_config() if kind.__module__.startswith("keras.src.layers") else None
        if (
            config is None
            or config.get("data_format") == "channels_first"
            or config.get("groups", 1) != 1
        ):
            return None
        axes = keras.tree.flatten(config.get("axis", -1))
        on_last_axis = all(axis in (-1, len(output.shape) - 1) for axis in axes)
        mixes = config.get("activation") in ("softmax", "log_softmax", "glu", "sparsemax")
        if kind in _WIDTHS and len(layer.weights) <= 2:  # no LoRA, and not quantized
            if kind is layers.Embedding:
                self._keep(*incoming)
            new = np.arange(len(self._sets), len(self._sets) + output.shape[-1])
            for number in new:
                self._sets.add(number)
            if mixes or not layer.trainable or len(new) < _LEAST_UNITS:
                self._keep(new)
            return new
        if kind is layers.Concatenate and on_last_axis:
            return np.concatenate(incoming)
        if kind in _JOINING and len({len(numbers) for numbers in incoming}) == 1:
            for one, *others in zip(*incoming, strict=True):
                for other in others:
                    self._sets.merge(one, other)
            return incoming[0]
        if kind is layers.Flatten and None not in first.shape[1:]:
            return np.tile(incoming[0], math.prod(first.shape[1:-1]))
        by_channel = any(word in kind.__name__ for word in _BY_CHANNEL) and not layer.weights
        by_channel |= kind is layers.Activation or (
            kind is layers.BatchNormalization and on_last_axis
        )
        by_channel |= (
            kind in (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
            and config["depth_multiplier"] == 1
        )
        return incoming[0] if by_channel and not mixes and len(incoming) == 1 else None

    def least_important(self, share: float) -> set[int]:
        """The channels to remove, ranked by the size of the weights that make one times that of those that read it."""
        making, reading = np.zeros(len(self._sets)), np.zeros(len(self._sets))
        roots = np.array([self._sets[number] for number in range(len(self._sets))])
        makers = [layer for layer in self.of_layer if type(layer) in _WIDTHS]
        for layer in makers:
            (incoming, outgoing), squares = (
                self.of_layer[layer],
                np.square(layer.get_weights()[0].astype("float64")),
            )
            squares = squares.reshape(-1, *squares.shape[-2:]).sum(0) / (squares.sum() or 1)
            np.add.at(making, roots[outgoing], squares.sum(0))
            if not isinstance(layer, layers.Embedding):
                np.add.at(reading, roots[incoming], squares.sum(1))
        dropped, decided = set(), {roots[_FIXED]}
        for layer in makers:
            free = sorted(
                set(roots[self.of_layer[layer][1]]) - decided,
                key=lambda root: making[root] * reading[root],
            )
            dropped |= set(free[: min(len(free) - 1, round(share * len(free)))] if free else [])
            decided |= set(free)
        return {number for number, root in enumerate(roots) if root in dropped}

    def narrowed(self, layer: LayerLike, dropped: set[int]) -> tuple[Any, list[Any]]:
        """A new layer, and its weights."""
        incoming, outgoing = (~np.isin(numbers, list(dropped)) for numbers in self.of_layer[layer])
        config, weights = layer.get_config(), layer.get_weights()
        if type(layer) in _WIDTHS:
            config[_WIDTHS[type(layer)]] = int(outgoing.sum())
            weights = [weight[..., outgoing] for weight in weights]
            weights[0] = (
                weights[0] if isinstance(layer, layers.Embedding) else weights[0][..., incoming, :]
            )
        else:  # the channels are on the last axis, except in a depthwise kernel
            weights = [
                weight[outgoing] if weight.ndim == 1 else weight[..., outgoing, :]
                for weight in weights
            ]
        # The functions of activations and regularizers that are the user's own cannot be made from
        # a config.
        own = {name: vars(layer)[name] for name in config if callable(vars(layer).get(name))}
        return type(layer)(**config | own | {"dtype": layer.dtype_policy}), weights
