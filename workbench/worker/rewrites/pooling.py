"""Find the Python function that a map calls, and check that other processes can run it."""

import inspect
import io
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import cloudpickle
import numpy as np
import tensorflow as tf

from workbench.capture.building import build
from workbench.capture.stages import Stage
from workbench.worker.pipeline import behaviour, samples
from workbench.worker.pipeline.behaviour import Behaviour
from workbench.worker.rewrites.proof import Namespace, Unproven, failing_as, without_autograph

WRAPPERS = ("numpy_function", "py_function")
SHARED_GENERATOR = "draws from a generator that all processes would share; use np.random"
_LARGEST_FUNCTION = 1_000_000  # bytes, with the globals that it uses


@dataclass(frozen=True)
class PythonCall:
    """The call of `tf.numpy_function` or `tf.py_function` within a map, from a trace."""

    wrapper: str
    function: Any
    inputs: list[Any]
    outputs: Any
    map_inputs: tuple[Any, ...]
    map_outputs: Any


def python_map(x: Any) -> Stage | None:
    """Return the last map of a pipeline that calls Python."""
    if isinstance(x, Stage):
        for stage in reversed(x.chain()):
            if stage.kind == "map" and stage.calls_python:
                return stage
    return None


def intercepting_python(stage: Stage, intercept: Callable[..., Any]) -> Any:
    """Return the map's function, in which `intercept` stands in for each of the `WRAPPERS`.

    It gets the wrapper's name, the wrapper with its other arguments bound, the Python function, and
    that function's inputs.
    """

    def stand_in(name: str) -> Any:
        wrapper = getattr(tf, name)

        def call(func: Any, inp: Any, *args: Any, **kwargs: Any) -> Any:
            return intercept(name, lambda *first: wrapper(*first, *args, **kwargs), func, list(inp))

        return without_autograph(call)

    patched = without_autograph(
        lambda: mock.patch.multiple(tf, **{name: stand_in(name) for name in WRAPPERS})
    )
    function = _python_function(stage)

    def mapped(*parts: Any) -> Any:  # AutoGraph converts this, and through it the user's function
        with patched():
            return function(*parts)

    return mapped


def _python_function(stage: Stage) -> Any:
    """Return the map's function, without a `tf.function` around it."""
    return getattr(stage.function, "python_function", stage.function)


def python_call(stage: Stage) -> PythonCall:
    """Trace the map, and return its one call of Python."""
    calls = []
    traces = []

    def record(name: str, wrapper: Any, function: Any, inputs: list[Any]) -> Any:
        outputs = wrapper(function, inputs)
        calls.append((name, function, inputs, outputs))
        return outputs

    recording = intercepting_python(stage, record)

    def traced(*parts: Any) -> Any:
        returned = recording(*parts)
        traces.append((parts, returned))
        return returned

    build(stage.changed(map_func=traced))
    if len(calls) != 1:
        raise Unproven(
            f"the {stage.name} must call tf.numpy_function or tf.py_function once, under that name"
        )
    return PythonCall(*calls[0], *traces[0])


def users_globals(stage: Stage) -> Namespace:
    function = inspect.unwrap(_python_function(stage))
    function = getattr(function, "func", function)  # within a partial
    return dict(getattr(function, "__globals__", {}))


def as_defined(function: Any) -> Any:
    """Return a copy of the function without the wrapper that TensorFlow hangs on it.

    To unpickle that wrapper, another process would have to import TensorFlow.
    """
    if not isinstance(function, types.FunctionType):
        return function
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    for name, value in vars(function).items():
        if getattr(value, "__wrapped__", None) is not function:
            setattr(copy, name, value)
    return copy


def name_of(value: Any, namespace: Namespace) -> str | None:
    """Return the expression for a global, or for an attribute of a module among the globals."""
    for name, item in namespace.items():
        if item is value:
            return name
    for name, module in namespace.items():
        if isinstance(module, types.ModuleType):
            for attribute, item in vars(module).items():
                if item is value:
                    return f"{name}.{attribute}"
    return None


@dataclass(frozen=True)
class Seeding:
    """The code by which the random generators in other processes follow from the script's."""

    imports: str
    draw: str  # an expression for a new seed, from the first generator
    lines: list[str]  # they set each generator from `seed`


def seeding(generators: list[Any], namespace: Namespace) -> Seeding:
    imports = ""
    draws = []
    lines = []
    for index, generator in enumerate(generators):
        name: str | None
        if generator is behaviour.NUMPY:
            name = "np.random"
        elif generator is behaviour.PYTHON:
            name = "python_random"
            imports = "import random as python_random\n"
        elif not (name := name_of(generator, namespace)):
            raise Unproven(f"its Python function {SHARED_GENERATOR}")
        seed = f"seed + {index}" if index else "seed"
        if isinstance(generator, np.random.Generator):
            draws.append(f"int({name}.integers(2**31 - 1))")
            algorithm = type(generator.bit_generator).__name__
            lines.append(f"{name}.bit_generator.state = np.random.{algorithm}({seed}).state")
        else:
            draws.append(f"{name}.randint(0, 2**31 - 1)")
            lines.append(f"{name}.seed({seed})")
    return Seeding(imports, draws[0], lines)


def require_portable(sample: Stage, function: Any, seen: Behaviour) -> None:
    """Raise Unproven unless each call can get a copy of the function, with its globals.

    `sample` is the map on a few examples.
    """
    with failing_as(f"the function `{sample.label}` cannot be sent to another process"):
        size = len(cloudpickle.dumps(as_defined(function)))
    if size > _LARGEST_FUNCTION:
        raise Unproven(
            f"its Python function uses {size / 1e6:,.0f} MB of globals, which each call would have"
            " to send"
        )
    if seen.own_generators and getattr(function, "__module__", "") != "__main__":
        raise Unproven(f"its Python function {SHARED_GENERATOR}")

    def state_without_generators() -> bytes:
        file = io.BytesIO()
        pickler = cloudpickle.Pickler(file)
        generators = {id(generator): "generator" for generator in seen.generators}
        pickler.persistent_id = lambda value: generators.get(id(value))
        pickler.dump(as_defined(function))
        return file.getvalue()

    before = state_without_generators()
    with behaviour.moved_generators():
        samples.count_all(sample)
    if seen.kept or seen.counts or state_without_generators() != before:
        raise Unproven(
            "its Python function keeps something from call to call, which the processes would not"
            " share"
        )
