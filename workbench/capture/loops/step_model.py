"""`StepModel`: a loop's step, with as much of a Keras model's interface as the questions need."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from workbench.capture.loops.batches import data_arguments
from workbench.capture.loops.logs import Results, logs_of
from workbench.capture.loops.reach import Reach, is_layer
from workbench.capture.loops.running_loop import space_of
from workbench.capture.loops.step import LoopStep, around_function
from workbench.capture.watching import users_frames
from workbench.compat import keras_private, tensorflow_private
from workbench.compat.interfaces import LayerLike, Method
from workbench.compat.libraries import is_a, is_optimizer, value_of, weights_of
from workbench.errors import BadTypeError, WorkloadError


class _AllCoresTraced(BaseException):
    """Leaves the loop's body, whose remaining Python cannot run within a trace."""


class StepModel:
    """Holds the layers, variables, metrics and optimizers that the step can reach.

    The optimizers are its attributes `optimizer_0`, `optimizer_1` and so on.
    """

    built = True
    optimizer = None
    loss = None

    def __init__(self, step: LoopStep) -> None:
        self.step = step
        self.name = step.cores[0].name
        self.cores = [core.function for core in step.cores]  # knobs may replace them
        self.run_eagerly = any(core.is_eager for core in step.cores)
        self.jit_compile = any(map(tensorflow_private.is_compiled_by_xla, self.cores))
        self.steps_per_execution = 1
        self.index = 0  # of the batch in its epoch
        self.results: Results = {}
        self.as_given: Callable[[Any], Any] | None = None  # for batches that are no tensors
        self.kept: list[Results] | None = None  # those since `reset_metrics`, if they are wanted

        reach = Reach(step.uses, step.attributes)
        if reach.holds(tf.distribute.Strategy, tf.distribute.DistributedValues):
            raise WorkloadError(
                "The step runs under a tf.distribute strategy. Hand over the step for one device."
            )
        held = _distinct(list(reach.with_variables.values()))
        if not held:
            raise WorkloadError(
                f"`{self.name}` uses no model and no variable that could be found. Pass the"
                " function that updates them."
            )
        self.metrics = [value for value in held if is_a(value, "metrics.Metric")]
        self._modules = list(filter(_is_plain_module, held))
        self._loose_variables = [
            value for value in held if isinstance(value, tf.Variable | keras.Variable)
        ]

        # The metrics of Keras 2 are layers.
        layers = [value for value in held if is_layer(value) and not is_a(value, "metrics.Metric")]
        for module in self._modules:
            layers += filter(is_layer, tf.nest.flatten(list(vars(module).values())))
        inner = {part for layer in layers for part in keras_private.all_layers(layer)[1:]}
        self.layers = [layer for layer in _distinct(layers) if layer not in inner]

        optimizers = list(filter(is_optimizer, held))
        if reach.trains_by_keras:
            optimizers += filter(None, (getattr(layer, "optimizer", None) for layer in self.layers))
        for index, optimizer in enumerate(_distinct(optimizers)):
            setattr(self, f"optimizer_{index}", optimizer)

    @property
    def distribute_strategy(self) -> Any:
        return tf.distribute.get_strategy()

    @property
    def has_python(self) -> bool:
        """Whether a step runs any Python besides the calls of graphs."""
        are_graphs = all(isinstance(core, tensorflow_private.Function) for core in self.cores)
        return self.step.has_python or not are_graphs

    @property
    def weights(self) -> list[Any]:
        return [each for each in self._found_variables() if tf.as_dtype(each.dtype).is_floating]

    @property
    def trainable_weights(self) -> list[Any]:
        return [weight for weight in self.weights if weight.trainable]

    @property
    def variables(self) -> list[Any]:
        """The weights, and also counters and the seeds of Keras's layers."""
        found = self._found_variables()
        for layer in self.layers:
            if isinstance(layer, keras.Layer):
                found += layer.variables
        return _distinct(found)

    def _found_variables(self) -> list[Any]:
        """Return the variables that exist by now: the first step may make more."""
        found = [weight for layer in self.layers for weight in weights_of(layer)]
        found += [variable for module in self._modules for variable in module.variables]
        # A variable of Keras and the one of TensorFlow within it are the same.
        by_value: dict[int, Any] = {}
        for variable in found + self._loose_variables:
            by_value.setdefault(id(value_of(variable)), variable)
        return list(by_value.values())

    def recording(self, cores: list[Any] | None = None) -> list[Method]:
        """Return the cores, wrapped so that each notes in `results` what it returns."""

        def recorded(index: int, core: Method) -> Method:
            def call(*args: Any, **kwargs: Any) -> Any:
                self.results[index] = core(*args, **kwargs)
                return self.results[index]

            return call

        return [recorded(index, core) for index, core in enumerate(cores or self.cores)]

    def begin_epoch(self, epoch: int) -> None:
        self.index = 0
        if self.step.begin_epoch:
            self.step.begin_epoch(epoch)

    def train_step(self, batch: Any) -> dict[str, Any]:
        """Run the loop's body for one batch, and return the logs."""
        if not tf.executing_eagerly():
            return self.logs(self._trace(batch))
        if self.as_given:
            batch = self.as_given(batch)
        self.step.body(self.recording(), batch, self.index)
        self.index += 1
        return self.logs(self.results)

    def _trace(self, batch: Any) -> Results:
        """Trace the body up to its last core, with every tf.function inlined."""
        results: Results = {}

        def traced(index: int, *args: Any, **kwargs: Any) -> Any:
            results[index] = tensorflow_private.with_autograph(self.cores[index])(*args, **kwargs)
            if len(results) == len(self.cores):
                raise _AllCoresTraced
            return results[index]

        def inlined(_: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            return tensorflow_private.with_autograph(function.python_function)(*args, **kwargs)

        cores = [functools.partial(traced, index) for index in range(len(self.cores))]
        with (
            tensorflow_private.around_function_calls(inlined),
            contextlib.suppress(_AllCoresTraced),
        ):
            self.step.body(cores, batch, 0)
        return results

    def logs(self, results: Results) -> dict[str, Any]:
        return logs_of(results, self.step.cores, self.metrics)

    def reset_metrics(self) -> None:
        self.kept = []
        for metric in self.metrics:
            metric.reset_state()


def _distinct(values: list[Any]) -> list[Any]:
    """Return each object once. Variables can be neither hashed nor compared."""
    return list({id(value): value for value in values}.values())


def _is_plain_module(value: Any) -> bool:
    return isinstance(value, tf.Module) and not (is_layer(value) or is_optimizer(value))


def reachable_layers(reach: Reach, space: Mapping[str, Any]) -> dict[str, LayerLike]:
    """Return the layers in `reach` whose expression means the same in `space`."""
    found = {}
    for expression, value in reach.values.items():
        with contextlib.suppress(NameError, AttributeError, LookupError, SyntaxError, TypeError):
            if is_layer(value) and eval(expression, dict(space)) is value:
                found[expression] = value
    return found


def from_function(function: Any, data: Any) -> tuple[StepModel, dict[str, Any]]:
    """Return the model and the arguments of `fit` that stand for a loop around this function."""
    if is_layer(function) or not callable(function):
        got = type(function).__name__
        message = f"step must be the function that trains on one batch, but got a {got}."
        if is_a(function, "Model"):
            message += " For a compiled model, use Workbench(model, data)."
        raise BadTypeError(message)
    arguments = data_arguments(data)
    roots = {"step": function}
    frames = users_frames()
    space = space_of(frames[-1]) if frames else {}
    reachable = reachable_layers(Reach(roots), space)
    is_eager = Reach(roots, following="python").learns_eagerly
    return StepModel(around_function(function, arguments["x"], is_eager, reachable)), arguments
