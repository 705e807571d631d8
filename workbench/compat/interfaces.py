"""What the workbench uses of Keras's objects, for the type checker and the reader.

Keras has no type hints, and an object may be of Keras 2 or Keras 3. Tensors stay `Any`.
"""

from collections.abc import Callable
from typing import Any, Protocol

Method = Callable[..., Any]


class VariableLike(Protocol):
    name: str
    path: str
    shape: Any
    dtype: Any
    device: str
    trainable: bool
    value: Any
    assign: Method
    numpy: Method


class OptimizerLike(Protocol):
    built: bool
    iterations: Any
    learning_rate: Any
    variables: list[Any]
    apply: Method
    build: Method
    get_config: Method


class LayerLike(Protocol):
    name: str
    built: bool
    trainable: bool
    dtype_policy: Any
    compute_dtype: str
    weights: list[Any]
    trainable_weights: list[Any]
    non_trainable_weights: list[Any]
    variables: list[Any]
    trainable_variables: list[Any]
    losses: list[Any]
    input_spec: Any
    call: Method
    count_params: Method
    get_config: Method
    get_weights: Method

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class ModelLike(LayerLike, Protocol):
    """A Keras model. A loop's `StepModel` stands in for one as far as its capabilities go."""

    layers: list[Any]
    input: Any
    output: Any
    outputs: list[Any]
    optimizer: Any
    loss: Any
    metrics: list[Any]
    metrics_variables: list[Any]
    distribute_strategy: Any
    jit_compile: bool
    run_eagerly: bool
    steps_per_execution: Any
    stop_training: bool
    stop_evaluating: bool
    train_function: Any
    test_function: Any
    make_train_function: Method
    make_test_function: Method
    train_step: Method
    test_step: Method
    compute_loss: Method
    compute_metrics: Method
    get_metrics_result: Method
    reset_metrics: Method
    build: Method
    fit: Method
    evaluate: Method
    predict: Method
    save: Method
    save_weights: Method
