"""Write the lines that run a map's Python function in a pool of processes."""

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
from workbench.worker.rewrites import proof
from workbench.worker.rewrites.proof import Unproven

WRAPPERS = ("numpy_function", "py_function")
_LARGEST_FUNCTION = 1_000_000  # bytes, with the globals that it uses
SHARED_GENERATOR = "draws from a generator that all processes would share; use np.random"


@dataclass(frozen=True)
class PythonCall:
    """The call of `tf.numpy_function` or `tf.py_function` within a map."""

    wrapper: str
    function: Any
    inputs: list[Any]
    outputs: Any
    given: tuple[Any, ...]  # the map's own arguments, and its results
    returned: Any


def replacing_python(
    function: Any, replace: Callable[[str, Any, Callable[..., Any], list[Any]], Any]
) -> Any:
    """A map's function, in which `replace(wrapper, func, call, inp)` stands for each `call(func)` of Python.

    Further arguments of `call` go before the function's own inputs.
    """

    def stand_in(wrapper: str, own: Any) -> Any:
        def wrapped(func: Any, inp: Any, *args: Any, **kwargs: Any) -> Any:
            return replace(
                wrapper,
                func,
                lambda other, *first: own(other, [*first, *inp], *args, **kwargs),
                list(inp),
            )

        return tf.autograph.experimental.do_not_convert(wrapped)

    def patch() -> Any:
        return mock.patch.multiple(
            tf, **{name: stand_in(name, getattr(tf, name)) for name in WRAPPERS}
        )

    patched, plain = (
        tf.autograph.experimental.do_not_convert(patch),
        getattr(function, "python_function", function),
    )

    def mapped(*parts: Any) -> Any:  # AutoGraph converts this, and through it the user's function
        with patched():
            return plain(*parts)

    return mapped


def python_call(stage: Stage) -> PythonCall:
    calls, seen = [], []

    def record(wrapper: str, function: Any, call: Any, inputs: list[Any]) -> Any:
        calls.append((wrapper, function, inputs, outputs := call(function)))
        return outputs

    recording = replacing_python(stage.function, record)

    def traced(*parts: Any) -> Any:
        returned = recording(*parts)
        seen.append((parts, returned))
        return returned

    build(stage.changed(map_func=traced))
    if len(calls) != 1:
        raise Unproven(
            f"the {stage.name} must call tf.numpy_function or tf.py_function once, under that name"
        )
    return PythonCall(*calls[0], *seen[0])


def users_globals(stage: Stage) -> dict[str, Any]:
    function = inspect.unwrap(getattr(stage.function, "python_function", stage.function))
    return dict(getattr(getattr(function, "func", function), "__globals__", {}))


def as_defined(function: Any) -> Any:
    """Without the wrapper that TensorFlow hangs on a function, for which another process would import TensorFlow."""
    if not isinstance(function, types.FunctionType):
        return function
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(
        {
            key: v
            for key, v in vars(function).items()
            if getattr(v, "__wrapped__", None) is not function
        }
    )
    return copy


def name_of(value: Any, space: dict[str, Any]) -> str | None:
    """The expression for a global, or for an attribute of a module among the globals."""
    modules = {
        name: vars(module) for name, module in space.items() if isinstance(module, types.ModuleType)
    }
    known = [
        *space.items(),
        *((f"{name}.{key}", item) for name, held in modules.items() for key, item in held.items()),
    ]
    return next((name for name, item in known if item is value), None)


@dataclass(frozen=True)
class Seeding:
    """How the generators of code that runs in other processes follow from those of the script."""

    imports: str
    draw: str  # an expression for a new seed, from the first of them
    lines: list[str]  # they set each of them from `seed`


def seeding(generators: list[Any], space: dict[str, Any]) -> Seeding:
    names = {id(behaviour.NUMPY): "np.random", id(behaviour.PYTHON): "python_random"}
    draws, lines = [], []
    for index, generator in enumerate(generators):
        if not (name := names.get(id(generator)) or name_of(generator, space)):
            raise Unproven(f"its Python function {SHARED_GENERATOR}")
        seed = f"seed + {index}" if index else "seed"
        if isinstance(generator, np.random.Generator):
            draws.append(f"int({name}.integers(2**31 - 1))")
            kind = type(generator.bit_generator).__name__
            lines.append(f"{name}.bit_generator.state = np.random.{kind}({seed}).state")
        else:
            draws.append(f"{name}.randint(0, 2**31 - 1)")
            lines.append(f"{name}.seed({seed})")
    uses_python = any(generator is behaviour.PYTHON for generator in generators)
    return Seeding("import random as python_random\n" * uses_python, draws[0], lines)


def require_portable(stage: Stage, call: PythonCall, supply: Stage, seen: Behaviour) -> None:
    """Raise Unproven unless each call can get a copy of the function, with its globals."""
    with proof.failing_as(f"the function `{stage.label}` cannot be sent to another process"):
        size = len(cloudpickle.dumps(as_defined(call.function)))
    if size > _LARGEST_FUNCTION:
        raise Unproven(
            f"its Python function uses {size / 1e6:,.0f} MB of globals, which each call would have"
            " to send"
        )
    if seen.own_generators and getattr(call.function, "__module__", "") != "__main__":
        raise Unproven(f"its Python function {SHARED_GENERATOR}")

    def state() -> bytes:
        file = io.BytesIO()
        pickler = cloudpickle.Pickler(file)
        pickler.persistent_id = lambda value: (
            "generator" if any(value is other for other in seen.generators) else None
        )
        pickler.dump(as_defined(call.function))
        return file.getvalue()

    before = state()
    with behaviour.moved_generators():
        samples.count_all(stage.after(supply))
    if seen.kept or seen.counts or state() != before:
        raise Unproven(
            "its Python function keeps something from call to call, which the processes would not"
            " share"
        )


def batch_map(
    stage: Stage, call: PythonCall, name: str, in_pool: str, takes_seed: bool
) -> str | None:
    """The text of a map for whole batches, if this one does nothing but call Python and declare shapes."""
    spec, many = build(stage).element_spec, isinstance(call.outputs, list | tuple)
    returned = call.returned if isinstance(call.returned, list | tuple) else [call.returned]
    results = list(call.outputs) if many else [call.outputs]
    if call.wrapper != "numpy_function" or not all(
        tf.is_tensor(part) for part in (*call.given, *returned)
    ):
        return None
    parameters = ["x", "y", "weights"][: len(call.given)] if len(call.given) <= 3 else []
    known = dict(zip(map(id, call.given), parameters, strict=False))
    inputs = [known.get(id(_declared(tensor))) for tensor in call.inputs]
    outputs = []
    for tensor, part in zip(map(_declared, returned), tf.nest.flatten(spec), strict=True):
        text = next(
            (
                f"out[{at}]" if many else "out"
                for at, result in enumerate(results)
                if result is tensor
            ),
            None,
        )
        if text and part.shape.rank is not None:
            text = f"tf.ensure_shape({text}, {(None, *part.shape)})"
        outputs.append(text or known.get(id(tensor)))
    if not (inputs and all(inputs) and all(outputs)):
        return None
    if takes_seed:
        parameters, inputs = ["seed", *parameters], ["seed", *inputs]
    kinds = ", ".join(f"tf.{result.dtype.name}" for result in results)
    return (
        f"def {name}({', '.join(parameters)}):\n    out = tf.numpy_function({in_pool},"
        f" [{', '.join(map(str, inputs))}], {f'[{kinds}]' if many else kinds})\n    return"
        f" {', '.join(map(str, outputs))}\n"
    )


def _declared(tensor: Any) -> Any:
    """The tensor whose shape this one only declares."""
    while tf.is_symbolic_tensor(tensor) and tensor.op.type in {"EnsureShape", "Identity"}:
        tensor = tensor.op.inputs[0]
    return tensor
