"""The time of each layer in a step that runs op by op, whose operations carry no layer's name in a trace."""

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
    """Gives the seconds within this block of each layer, LOSS and OPTIMIZER, without those of their parts."""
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

    methods = [
        (each, libraries.update_method(each), OPTIMIZER)
        for each in keras_private.optimizer_attributes(model).values()
    ]
    methods += [
        (model, name, LOSS) for name in ("compute_loss", "compute_metrics") if hasattr(model, name)
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(around_layer_calls(of_layer))
        for holder, name, owner in methods:
            stack.enter_context(
                mock.patch.dict(
                    vars(holder), {name: functools.partial(timed, owner, getattr(holder, name))}
                )
            )
        yield seconds
