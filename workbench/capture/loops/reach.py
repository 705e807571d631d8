"""What a piece of the user's code can reach, found by following names, and without running it."""

import ast
import collections
import contextlib
import dis
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import keras
import tensorflow as tf

from workbench.capture.origins import definition, is_users
from workbench.compat.keras_private import all_layers
from workbench.compat.libraries import is_a, is_optimizer
from workbench.compat.tensorflow_private import Function

# The functions that are entered; "python" stops at each tf.function.
Following = Literal["all", "python", "none"]

# Packages whose functions compute, and leave nothing behind.
PURE = frozenset(
    {
        "tensorflow",
        "keras",
        "tf_keras",
        "numpy",
        "scipy",
        "einops",
        "wrapt",
        "optree",
        "tree",
        "ml_dtypes",
        "google",
    }
    | {
        "builtins",
        "math",
        "operator",
        "functools",
        "itertools",
        "collections",
        "contextlib",
        "typing",
        "statistics",
    }
    | {"types", "dataclasses", "enum", "abc", "argparse", "absl", "copy", "weakref"}
)
_ASSIGNING = frozenset(
    {"assign", "assign_sub", "assign_add"}
    | {f"scatter_{nd}{how}" for nd in ("", "nd_") for how in ("sub", "add", "update")}
)
_IMPLICIT = frozenset({"call", "__call__"})
_MOST_ITEMS = 500  # of a container
_ABSENT = object()


def is_pure(package: str) -> bool:
    return package in PURE or package.startswith(("tensorflow_", "keras_", "tf_"))


def package_of(value: Any) -> str | None:
    """The library that a module, class, function or instance is from. None for the user's own."""
    if isinstance(value, types.ModuleType):
        name = str(getattr(value, "__name__", None) or "tensorflow")
    else:
        named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        name = str((value if named else type(value)).__module__ or "builtins")
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names or is_pure(package):
        return package
    file = getattr(sys.modules.get(name), "__file__", None)
    return None if name == "__main__" or not file or is_users(file) else package


class Reach:
    def __init__(
        self, roots: Mapping[str, Any], attributes: Iterable[str] = (), following: Following = "all"
    ) -> None:
        self.attributes = set(attributes)  # all that its code names
        self.names = set(roots)  # the variables that it reads
        self.outer_names: set[str] = set()  # those that its functions read from around them
        self.values: dict[str, Any] = {}  # by the expression that leads to each
        self.functions: list[Any] = []  # the user's
        self._following, self._seen = following, set[int]()
        self._waiting = collections.deque(roots.items())
        self._holders: list[tuple[str, Any, set[str]]] = []
        while self._waiting:
            while self._waiting:
                self._visit(*self._waiting.popleft())
            for label, holder, taken in self._holders:
                for name in sorted((self.attributes | _IMPLICIT) - taken):
                    taken.add(name)
                    if (member := _member(holder, name)) is not _ABSENT:
                        self._waiting.append((f"{label}.{name}", member))

    @classmethod
    def of(
        cls, nodes: Iterable[ast.AST], space: Mapping[str, Any], following: Following = "all"
    ) -> "Reach":
        parts = [part for node in nodes for part in ast.walk(node)]
        names = [
            part.id
            for part in parts
            if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)
        ]
        attributes = (part.attr for part in parts if isinstance(part, ast.Attribute))
        found = cls({name: space[name] for name in names if name in space}, attributes, following)
        found.names.update(names)
        return found

    def _visit(self, label: str, value: Any) -> None:
        self.values.setdefault(label, value)
        if id(value) in self._seen or isinstance(
            value, str | bytes | int | float | None | tf.Variable | tf.Tensor
        ):
            return
        self._seen.add(id(value))
        if isinstance(value, Function):
            if self._following == "all":
                self._waiting.append((f"{label}.python_function", value.python_function))
        elif isinstance(value, types.MethodType):
            # Within a method that is a tf.function.
            owner = getattr(value.__self__, "weakrefself_target__", None)
            self.attributes.add(value.__name__)
            self._waiting += [
                ("self", owner() if owner else value.__self__),
                (f"{label}.__func__", value.__func__),
            ]
        elif isinstance(value, functools.partial):
            self._waiting += [
                (f"{label}.func", value.func),
                *_items(label, value.args),
                *_items(label, value.keywords),
            ]
        elif isinstance(value, types.FunctionType):
            self._enter(label, value)
        elif isinstance(value, list | tuple | dict | collections.deque):
            self._waiting += _items(label, value)
        elif is_a(value, "layers.Layer"):
            self._holders.append((label, value, set()))
            self._waiting += [
                (part.name, part) for part in all_layers(value)[1:] if package_of(part) is None
            ]
        elif package_of(value) is None or not isinstance(value, type | types.ModuleType):
            self._holders.append((label, value, set()))

    def _enter(self, label: str, function: Any) -> None:
        if (wrapped := vars(function).get("__wrapped__")) is not None:
            self._waiting.append((f"{label}.__wrapped__", wrapped))
        if self._following == "none" or not is_users(function.__code__.co_filename):
            return
        self.functions.append(function)
        held = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name, cell in held.items():
            with contextlib.suppress(ValueError):  # an empty cell
                self._waiting.append((name, cell.cell_contents))
        read = set(held)
        for instruction in _instructions(function.__code__):
            if instruction.opname in {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "LOAD_SUPER_ATTR"}:
                self.attributes.add(instruction.argval)
            elif instruction.opname in {"LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"}:
                read.add(instruction.argval)
        self._waiting += [
            (name, function.__globals__[name])
            for name in sorted(read)
            if name in function.__globals__
        ]
        self._waiting += _items(f"{label}.__defaults__", function.__defaults__ or ())
        self.names |= read
        self.outer_names |= read

    def holds(self, *kinds: type) -> bool:
        return any(isinstance(value, kinds) for value in self.values.values())

    @property
    def packages(self) -> set[str]:
        return {package for value in self.values.values() if (package := package_of(value))}

    @property
    def trains_by_keras(self) -> bool:
        """It calls a model's own step."""
        has_model = any(is_a(value, "Model") for value in self.values.values())
        return has_model and bool(self.attributes & {"train_on_batch", "train_step"})

    @property
    def optimizes(self) -> bool:
        has_optimizer = any(map(is_optimizer, self.values.values()))
        by_name = "apply_gradients" in self.attributes or (
            has_optimizer and self.attributes & {"apply", "minimize"}
        )
        return bool(by_name) or self.trains_by_keras

    @property
    def differentiates(self) -> bool:
        return "GradientTape" in self.attributes | self.names or "gradient" in self.attributes

    @property
    def assigns(self) -> bool:
        return bool(self.attributes & _ASSIGNING) and any(
            map(holds_variables, self.values.values())
        )

    @property
    def learns(self) -> bool:
        return self.optimizes or (self.differentiates and self.assigns)


def holds_variables(value: Any) -> bool:
    kinds = (tf.Variable, keras.Variable, tf.Module)
    return (
        isinstance(value, kinds)
        or is_optimizer(value)
        or is_a(value, "layers.Layer", "metrics.Metric")
    )


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _items(label: str, container: Any) -> list[tuple[str, Any]]:
    pairs = container.items() if isinstance(container, dict) else enumerate(container)
    return [(f"{label}[{key!r}]", item) for key, item in itertools.islice(pairs, _MOST_ITEMS)]


def _member(holder: Any, name: str) -> Any:
    """An attribute, or a method of the user's. No property or `__getattr__` runs."""
    if name in (state := getattr(holder, "__dict__", {})):
        return state[name]
    member = inspect.getattr_static(type(holder), name, _ABSENT)
    member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    is_data = isinstance(member, int | float | list | dict) and package_of(holder) is None
    return member if is_data or (callable(member) and definition(member)) else _ABSENT
