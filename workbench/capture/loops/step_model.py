"""`StepModel`: a loop's step and what it uses, with as much of a Keras model's interface as the questions need."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.loops.batches import data_arguments
from workbench.capture.loops.reach import Reach, holds_variables
from workbench.capture.loops.running_loop import space_of
from workbench.capture.loops.step import LOSS_NAME, LoopStep, of_function
from workbench.capture.watching import users_frames
from workbench.compat import keras_private, tensorflow_private
from workbench.compat.libraries import is_a, is_optimizer, value_of, weights_of
from workbench.errors import BadTypeError, WorkloadError

Results = dict[int, Any]  # what each core last returned, by its place


class _Returned(BaseException):
    """Leaves the loop's body once its cores are traced."""


class StepModel:
    built, optimizer, loss = True, None, None

    def __init__(self, step: LoopStep) -> None:
        self.step, self.name = step, step.cores[0].name
        self.cores = [core.function for core in step.cores]  # as the knobs leave them
        self.run_eagerly = any(core.is_eager for core in step.cores)
        self.jit_compile = any(map(tensorflow_private.is_compiled_by_xla, self.cores))
        self.steps_per_execution = 1
        self.index = 0  # of the batch in its epoch
        self.results: Results = {}
        self.as_given: Callable[[Any], Any] | None = None  # for batches that are no tensors
        self.kept: list[Results] | None = None  # those since `reset_metrics`, if they are wanted
        reach = Reach(step.uses, step.attributes)
        held = {id(value): value for value in reach.values.values() if holds_variables(value)}
        if reach.holds(tf.distribute.Strategy, tf.distribute.DistributedValues):
            raise WorkloadError(
                "The step runs under a tf.distribute strategy. Hand over the step for one device."
            )
        if not held:
            raise WorkloadError(
                f"`{self.name}` uses no model and no variable that could be found. Pass the"
                " function that updates them."
            )
        self._held = list(held.values())
        layers = [
            value
            for value in self._held
            if is_a(value, "layers.Layer") and not is_a(value, "metrics.Metric")
        ]
        layers += [
            part for module in self._held if _is_plain(module) for part in _layers_in(module)
        ]
        within = {part for layer in layers for part in keras_private.all_layers(layer)[1:]}
        self.layers = [layer for layer in dict.fromkeys(layers) if layer not in within]
        self.metrics = [value for value in self._held if is_a(value, "metrics.Metric")]
        models = [
            layer
            for layer in self.layers
            if reach.trains_by_keras and getattr(layer, "optimizer", None)
        ]
        optimizers = dict.fromkeys(
            [*filter(is_optimizer, self._held), *(model.optimizer for model in models)]
        )
        vars(self).update({f"optimizer_{place}": each for place, each in enumerate(optimizers)})

    @property
    def distribute_strategy(self) -> Any:
        return tf.distribute.get_strategy()

    @property
    def has_python(self) -> bool:
        return self.step.has_python or not all(
            isinstance(core, tensorflow_private.Function) for core in self.cores
        )

    @property
    def weights(self) -> list[Any]:
        return [each for each in self._found_variables() if tf.as_dtype(each.dtype).is_floating]

    def _found_variables(self) -> list[Any]:
        found = [weight for layer in self.layers for weight in weights_of(layer)]
        found += [
            variable for module in self._held if _is_plain(module) for variable in module.variables
        ]
        found += [value for value in self._held if isinstance(value, tf.Variable | keras.Variable)]
        return list({id(value_of(weight)): weight for weight in reversed(found)}.values())[::-1]

    @property
    def trainable_weights(self) -> list[Any]:
        return [weight for weight in self.weights if weight.trainable]

    @property
    def variables(self) -> list[Any]:
        """With counters, and the seeds of Keras's layers."""
        seeds = [
            each
            for layer in self.layers
            if isinstance(layer, keras.Layer)
            for each in layer.variables
        ]
        return list({id(each): each for each in (*self._found_variables(), *seeds)}.values())

    def recording(self, cores: list[Any] | None = None) -> list[Callable[..., Any]]:
        """The cores, each noting what it returns."""

        def noting(place: int, core: Any) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                self.results[place] = result = core(*args, **kwargs)
                return result

            return call

        return [noting(place, core) for place, core in enumerate(cores or self.cores)]

    def begin_epoch(self, epoch: int) -> None:
        self.index = 0
        if self.step.begin_epoch:
            self.step.begin_epoch(epoch)

    def train_step(self, batch: Any) -> dict[str, Any]:
        """One step of the loop.

        In a trace it ends with the last core, and has every tf.function inlined.
        """
        if tf.executing_eagerly():
            self.step.body(
                self.recording(), self.as_given(batch) if self.as_given else batch, self.index
            )
            self.index += 1
            return self.logs(self.results)
        results: Results = {}

        def traced(place: int, *args: Any, **kwargs: Any) -> Any:
            results[place] = tensorflow_private.with_autograph(self.cores[place])(*args, **kwargs)
            if len(results) == len(self.cores):
                raise _Returned
            return results[place]

        def inlined(_: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            return tensorflow_private.with_autograph(function.python_function)(*args, **kwargs)

        with tensorflow_private.around_function_calls(inlined), contextlib.suppress(_Returned):
            self.step.body(
                [functools.partial(traced, place) for place in range(len(self.cores))], batch, 0
            )
        return self.logs(results)

    def logs(self, results: Results) -> dict[str, Any]:
        """The numbers among the results, by name. The loss is under "loss" if there is just one."""
        named = {
            name: value
            for place, result in results.items()
            for name, value in self._named(place, result)
        }
        named = {name: value for name, value in named.items() if _is_number(value)}
        means = (
            metric
            for metric in self.metrics
            if type(metric).__name__ == "Mean" and LOSS_NAME.search(metric.name)
        )
        losses = [name for name in named if LOSS_NAME.search(name)]
        if not losses and (kept := {metric.name: metric.result() for metric in means}):
            named, losses = named | kept, list(kept)
        losses = losses or [name for name in named if "acc" not in name][:1]
        totals = (
            [name for name in losses if name == "loss" or "total" in name] if losses[1:] else losses
        )
        logs = {
            name: value
            for name, value in named.items()
            if name in losses or not len(np.shape(value))
        }
        logs = {name: tf.reduce_mean(tf.cast(value, tf.float32)) for name, value in logs.items()}
        return {
            "loss" if [name] == totals[:1] and not totals[1:] else name: value
            for name, value in logs.items()
        }

    def _named(self, place: int, result: Any) -> Iterator[tuple[str, Any]]:
        core = self.step.cores[place]
        if isinstance(result, Mapping):
            yield from ((str(name), value) for name, value in result.items())
            return
        values = list(result) if isinstance(result, tuple | list) else [result]
        numbered = [f"{core.name}[{at}]" for at in range(len(values))]
        names = getattr(
            result, "_fields", core.results if len(core.results) == len(values) else numbered
        )
        prefix = (
            f"{core.name}: "
            if any(other.results == core.results for other in self.step.cores[:place])
            else ""
        )
        yield from ((prefix + name, value) for name, value in zip(names, values, strict=True))

    def reset_metrics(self) -> None:
        self.kept = []
        for metric in self.metrics:
            metric.reset_state()


def _is_plain(value: Any) -> bool:
    return isinstance(value, tf.Module) and not (is_a(value, "layers.Layer") or is_optimizer(value))


def _layers_in(module: Any) -> list[Any]:
    return [
        part for part in tf.nest.flatten(list(vars(module).values())) if is_a(part, "layers.Layer")
    ]


def _is_number(value: Any) -> bool:
    if isinstance(value, tf.Tensor):
        return bool(value.dtype.is_floating)
    return isinstance(value, float | np.floating) or (
        isinstance(value, np.ndarray) and value.dtype.kind == "f"
    )


def is_eager(reach: Reach) -> bool:
    """Of a reach that stops at each tf.function: whether the learning is done outside them."""
    is_by_hand = reach.differentiates or (
        reach.trains_by_keras and "train_on_batch" not in reach.attributes
    )
    return is_by_hand or not (reach.holds(tensorflow_private.Function) or reach.trains_by_keras)


def reachable_layers(reach: Reach, space: Mapping[str, Any]) -> dict[str, Any]:
    """The layers whose expression means the same in `space`."""
    found: dict[str, Any] = {}
    for expression, value in reach.values.items():
        if is_a(value, "layers.Layer"):
            with contextlib.suppress(
                NameError, AttributeError, LookupError, SyntaxError, TypeError
            ):
                found |= {expression: value} if eval(expression, dict(space)) is value else {}
    return found


def from_function(function: Any, data: Any) -> tuple[StepModel, dict[str, Any]]:
    """The model and the arguments of `fit` that stand for a loop around this function."""
    if is_a(function, "layers.Layer") or not callable(function):
        raise BadTypeError(
            "step must be the function that trains on one batch, but got a"
            f" {type(function).__name__}."
            + (
                " For a compiled model, use Workbench(model, data)."
                if is_a(function, "Model")
                else ""
            )
        )
    arguments, roots = data_arguments(data), {"step": function}
    reachable = reachable_layers(Reach(roots), next(map(space_of, users_frames()[-1:]), {}))
    step = of_function(
        function, arguments["x"], is_eager(Reach(roots, following="python")), reachable
    )
    return StepModel(step), arguments
