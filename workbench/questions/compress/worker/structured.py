"""Remove whole units and channels, so that the model that remains is really smaller."""

import itertools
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
    """Return a new model without `share` of the units of each layer that can lose some.

    Return None if there is no such layer.
    """
    nodes = keras_private.graph_nodes(model)
    if nodes is None:
        return None
    channels = _Channels(model, nodes)
    dropped = channels.least_important(share)
    copies = {}
    for layer in model.layers:
        if isinstance(layer, keras.Model) and (smaller := narrowed(layer, share)):
            copies[layer] = smaller
    if not dropped and not copies:
        return None
    weights = {}
    for layer in channels.of_layer:
        copies[layer], weights[layer] = channels.narrowed(layer, dropped)
    clone = keras.models.clone_model(model, clone_function=lambda op: copies.get(op, op))
    for layer in weights:
        copies[layer].set_weights(weights[layer])
        copies[layer].trainable = layer.trainable
    return clone


class _Channels:
    """Numbers every channel of every tensor, and joins those that must be removed together."""

    def __init__(self, model: ModelLike, nodes: list[tuple[Any, list[Any], list[Any]]]) -> None:
        self._sets = DisjointSet([_FIXED])
        self._of_tensor: dict[int, Any] = {}
        # For each layer, the numbers that come in and those that go out.
        self.of_layer: dict[Any, tuple[Any, Any]] = {}
        calls = [operation for operation, _, _ in nodes]
        for operation, inputs, outputs in nodes:
            incoming = list(map(self._numbers, inputs))
            outgoing = None
            if calls.count(operation) == 1 and len(outputs) == 1 and inputs:
                outgoing = self._through(operation, incoming, inputs[0], outputs[0])
            if outgoing is None:
                self._keep(*incoming)
            else:
                self._of_tensor[id(outputs[0])] = outgoing
                self.of_layer[operation] = incoming[0], outgoing
        self._keep(*map(self._numbers, model.outputs))

    def _numbers(self, tensor: Any) -> Any:
        return self._of_tensor.get(id(tensor), np.full((tensor.shape or [0])[-1] or 0, _FIXED))

    def _keep(self, *numbers: Any) -> None:
        for number in itertools.chain(*numbers):
            self._sets.merge(number, _FIXED)

    def _through(self, layer: LayerLike, incoming: list[Any], first: Any, output: Any) -> Any:
        """Return the numbers of the layer's output, or None for a layer that is not understood."""
        kind = type(layer)
        if not kind.__module__.startswith("keras.src.layers"):
            return None
        config = layer.get_config()
        if config.get("data_format") == "channels_first" or config.get("groups", 1) != 1:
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
        if kind in _JOINING and len(set(map(len, incoming))) == 1:
            for others in incoming[1:]:
                for one, other in zip(incoming[0], others, strict=True):
                    self._sets.merge(one, other)
            return incoming[0]
        if kind is layers.Flatten and None not in first.shape[1:]:
            return np.tile(incoming[0], math.prod(first.shape[1:-1]))
        if kind is layers.BatchNormalization:
            by_channel = on_last_axis
        elif kind in (layers.DepthwiseConv1D, layers.DepthwiseConv2D):
            by_channel = config["depth_multiplier"] == 1
        elif kind is layers.Activation:
            by_channel = True
        else:
            by_channel = any(word in kind.__name__ for word in _BY_CHANNEL) and not layer.weights
        return incoming[0] if by_channel and not mixes and len(incoming) == 1 else None

    def least_important(self, share: float) -> set[int]:
        """Return the channels to remove.

        A channel ranks by the size of the weights that make it, times that of those that read it.
        """
        roots = np.array([self._sets[number] for number in self._sets])
        making = np.zeros(len(roots))
        reading = np.zeros(len(roots))
        makers = [layer for layer in self.of_layer if type(layer) in _WIDTHS]
        for layer in makers:
            incoming, outgoing = self.of_layer[layer]
            squares = np.square(layer.get_weights()[0].astype("float64"))
            squares = squares.reshape(-1, *squares.shape[-2:]).sum(0) / (squares.sum() or 1)
            np.add.at(making, roots[outgoing], squares.sum(0))
            if not isinstance(layer, layers.Embedding):
                np.add.at(reading, roots[incoming], squares.sum(1))
        importance = making * reading
        dropped = set()
        decided = {roots[_FIXED]}
        for layer in makers:
            _, outgoing = self.of_layer[layer]
            free = sorted(set(roots[outgoing]) - decided, key=importance.__getitem__)
            dropped.update(free[: min(len(free) - 1, round(share * len(free)))])
            decided.update(free)
        return {number for number, root in enumerate(roots) if root in dropped}

    def narrowed(self, layer: LayerLike, dropped: set[int]) -> tuple[Any, list[Any]]:
        """Return a new layer without the dropped channels, and its weights."""
        incoming, outgoing = (~np.isin(numbers, list(dropped)) for numbers in self.of_layer[layer])
        config = layer.get_config()
        weights = layer.get_weights()
        if type(layer) in _WIDTHS:
            config[_WIDTHS[type(layer)]] = int(outgoing.sum())
            weights = [weight[..., outgoing] for weight in weights]
            if not isinstance(layer, layers.Embedding):
                weights[0] = weights[0][..., incoming, :]
        else:  # the channels are on the last axis, except in a depthwise kernel
            weights = [
                weight[outgoing] if weight.ndim == 1 else weight[..., outgoing, :]
                for weight in weights
            ]
        # The user's own activations and regularizers cannot be made from a config.
        own = {name: vars(layer)[name] for name in config if callable(vars(layer).get(name))}
        return type(layer)(**config | own | {"dtype": layer.dtype_policy}), weights
