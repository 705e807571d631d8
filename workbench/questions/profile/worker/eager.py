"""Time each layer of an eager step, whose operations carry no layer's name in a trace."""

import collections
import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from workbench.compat import keras_private, libraries
from workbench.compat.interfaces import LayerLike, ModelLike
from workbench.worker.activations import around_layer_calls
from workbench.worker.scopes import LOSS, OPTIMIZER

NOTE = (
    "The step runs op by op, so these are Python's times. The backward pass is one call, which is"
    " not assigned."
)


@contextlib.contextmanager
def python_seconds(model: ModelLike) -> Iterator[dict[Any, float]]:
    """Yield the seconds in this block of each layer, LOSS and OPTIMIZER, without their parts."""
    seconds: dict[Any, float] = collections.defaultdict(float)
    running: list[Any] = []

    def timed(owner: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        running.append(owner)
        started = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            took = time.perf_counter() - started
            seconds[running.pop()] += took
            if running:
                seconds[running[-1]] -= took

    def of_layer(original: Any, layer: LayerLike, /, *args: Any, **kwargs: Any) -> Any:
        return timed(layer, original, layer, *args, **kwargs)

    with around_layer_calls(of_layer), contextlib.ExitStack() as stack:

        def time_method(holder: object, name: str, owner: str) -> None:
            method = functools.partial(timed, owner, getattr(holder, name))
            stack.enter_context(mock.patch.dict(vars(holder), {name: method}))

        for optimizer in keras_private.optimizer_attributes(model).values():
            time_method(optimizer, libraries.update_method(optimizer), OPTIMIZER)
        for name in ("compute_loss", "compute_metrics"):
            if hasattr(model, name):
                time_method(model, name, LOSS)
        yield seconds
