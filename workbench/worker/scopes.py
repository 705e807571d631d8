"""Find the layer that an operation belongs to, from the name scopes of the traced step."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Self

import tensorflow as tf

from workbench.compat import keras_private, libraries
from workbench.compat.interfaces import ModelLike
from workbench.worker.activations import around_layer_calls

LOSS = "loss"
OPTIMIZER = "optimizer"


class Scopes:
    """Notes each layer's name scope while it is traced.

    Names alone would mislead: the second call of `dense` is traced as `dense_1`.
    """

    def __init__(self) -> None:
        self._owners: dict[str, Any] = {}
        watched: set[Any] = set()

        def call(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if layer not in watched:
                watched.add(layer)
                keras_private.set_attribute(layer, "call", self._noting(layer.call, layer))
            return original(layer, *args, **kwargs)

        self._watching = contextlib.ExitStack()  # for the rest of this process
        self._watching.enter_context(around_layer_calls(call))

    def including(self, model: ModelLike) -> Self:
        """Give the model's loss and its optimizers scopes too."""
        for name in ("compute_loss", "compute_metrics"):
            if hasattr(model, name):
                in_scope = self.scoped(getattr(model, name), name, LOSS)
                keras_private.set_attribute(model, name, in_scope)
        for optimizer in keras_private.optimizer_attributes(model).values():
            name = libraries.update_method(optimizer)
            in_scope = self.scoped(getattr(optimizer, name), OPTIMIZER, OPTIMIZER)
            keras_private.set_attribute(optimizer, name, in_scope)
        return self

    def _noting(self, function: Callable[..., Any], owner: Any) -> Callable[..., Any]:
        @functools.wraps(function)
        def noting(*args: Any, **kwargs: Any) -> Any:
            self._owners[tf.get_current_name_scope()] = owner
            return function(*args, **kwargs)

        return noting

    def scoped(self, function: Callable[..., Any], scope: str, owner: Any) -> Callable[..., Any]:
        """Return `function` with its operations in a scope that belongs to `owner`."""

        def in_scope(*args: Any, **kwargs: Any) -> Any:
            with tf.name_scope(scope):
                self._owners[tf.get_current_name_scope()] = owner
                return function(*args, **kwargs)

        return in_scope

    def owner(self, operation: str) -> Any:
        """Return the innermost layer, LOSS, OPTIMIZER or other owner; or None if there is none."""
        parts = operation.split("/")[:-1]
        spans = (
            "/".join(parts[start:end]) for end in range(len(parts), 0, -1) for start in range(end)
        )
        return next((self._owners[span] for span in spans if span in self._owners), None)


def is_backward(operation: str) -> bool:
    return "gradient_tape/" in operation or "gradients/" in operation
