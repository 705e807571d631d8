"""Find the objects that a piece of the user's code can use, by its names and without running it."""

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
from workbench.capture.reading import find_all
from workbench.compat.keras_private import all_layers
from workbench.compat.libraries import is_a, is_optimizer
from workbench.compat.tensorflow_private import Function

# Which of the user's functions are looked into. "python" stops at each tf.function.
Following = Literal["all", "python", "none"]

# Packages whose functions only compute: they write no file and send nothing.
_PURE = {
    "tensorflow",
    "keras",
    "numpy",
    "scipy",
    "einops",
    "wrapt",
    "optree",
    "tree",
    "ml_dtypes",
    "google",
    "absl",
    "builtins",
    "math",
    "operator",
    "functools",
    "itertools",
    "collections",
    "contextlib",
    "typing",
    "statistics",
    "types",
    "dataclasses",
    "enum",
    "abc",
    "argparse",
    "copy",
    "weakref",
}
# The methods that change a variable.
_ASSIGNING = {
    "assign",
    "assign_add",
    "assign_sub",
    "scatter_add",
    "scatter_sub",
    "scatter_update",
    "scatter_nd_add",
    "scatter_nd_sub",
    "scatter_nd_update",
}
_CALLED_WITHOUT_NAME = {"call", "__call__"}
_MOST_ITEMS = 500  # of a container
_ABSENT = object()


def is_pure(package: str) -> bool:
    return package in _PURE or package.startswith(("tensorflow_", "keras_", "tf_"))


def package_of(value: Any) -> str | None:
    """Return the library of a module, class, function or instance. None for the user's own."""
    if isinstance(value, types.ModuleType):
        name = str(getattr(value, "__name__", None) or "tensorflow")
    else:
        if not isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            value = type(value)
        name = str(value.__module__ or "builtins")
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names or is_pure(package):
        return package
    file = getattr(sys.modules.get(name), "__file__", None)
    is_own = name == "__main__" or not file or is_users(file)
    return None if is_own else package


class Reach:
    """The objects that code can use, starting from `roots`.

    It follows containers, and the globals and closures of the user's functions. Of any other
    object it follows only those attributes that some of the code names.
    """

    def __init__(
        self, roots: Mapping[str, Any], attributes: Iterable[str] = (), following: Following = "all"
    ) -> None:
        self.attributes = set(attributes)  # all that the code names
        self.names = set(roots)  # the variables that it reads
        self.outer_names: set[str] = set()  # those that its functions read from around them
        self.values: dict[str, Any] = {}  # by the expression that leads to each
        self.functions: list[Any] = []  # the user's
        self._following = following
        self._seen: set[int] = set()
        self._waiting = collections.deque(roots.items())
        # Each object with attributes: its expression, itself, and the attributes followed so far.
        self._holders: list[tuple[str, Any, set[str]]] = []
        while self._waiting:
            self._visit(*self._waiting.popleft())
            if not self._waiting:  # the functions that were found may name further attributes
                self._follow_attributes()

    @classmethod
    def of(
        cls, nodes: Iterable[ast.AST], space: Mapping[str, Any], following: Following = "all"
    ) -> "Reach":
        """Return the reach of these nodes, whose variables have their values in `space`."""
        nodes = list(nodes)
        names = [name.id for name in find_all(ast.Name, *nodes) if isinstance(name.ctx, ast.Load)]
        attributes = [node.attr for node in find_all(ast.Attribute, *nodes)]
        reach = cls({name: space[name] for name in names if name in space}, attributes, following)
        reach.names.update(names)
        return reach

    def _add(self, label: str, value: Any) -> None:
        self._waiting.append((label, value))

    def _add_items(self, label: str, container: Any) -> None:
        pairs = container.items() if isinstance(container, dict) else enumerate(container)
        for key, item in itertools.islice(pairs, _MOST_ITEMS):
            self._add(f"{label}[{key!r}]", item)

    def _follow_attributes(self) -> None:
        for label, holder, followed in self._holders:
            for name in sorted((self.attributes | _CALLED_WITHOUT_NAME) - followed):
                followed.add(name)
                member = _member(holder, name)
                if member is not _ABSENT:
                    self._add(f"{label}.{name}", member)

    def _visit(self, label: str, value: Any) -> None:
        self.values.setdefault(label, value)
        is_leaf = isinstance(value, str | bytes | int | float | None | tf.Variable | tf.Tensor)
        if is_leaf or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Function):
            if self._following == "all":
                self._add(f"{label}.python_function", value.python_function)
        elif isinstance(value, types.MethodType):
            self.attributes.add(value.__name__)
            # A method that is a tf.function holds its object by a weak reference.
            reference = getattr(value.__self__, "weakrefself_target__", None)
            self._add("self", reference() if reference else value.__self__)
            self._add(f"{label}.__func__", value.__func__)
        elif isinstance(value, functools.partial):
            self._add(f"{label}.func", value.func)
            self._add_items(label, value.args)
            self._add_items(label, value.keywords)
        elif isinstance(value, types.FunctionType):
            self._visit_function(label, value)
        elif isinstance(value, list | tuple | dict | collections.deque):
            self._add_items(label, value)
        elif package_of(value) is None or not isinstance(value, type | types.ModuleType):
            self._holders.append((label, value, set()))
            if is_layer(value):  # Keras calls the layers within it, though no code names them
                for inner in all_layers(value)[1:]:
                    if package_of(inner) is None:
                        self._add(inner.name, inner)

    def _visit_function(self, label: str, function: Any) -> None:
        wrapped = vars(function).get("__wrapped__")
        if wrapped is not None:
            self._add(f"{label}.__wrapped__", wrapped)
        code = function.__code__
        if self._following == "none" or not is_users(code.co_filename):
            return
        self.functions.append(function)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                self._add(name, cell.cell_contents)
        read = set(code.co_freevars)
        for instruction in _instructions(code):
            if instruction.opname in {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "LOAD_SUPER_ATTR"}:
                self.attributes.add(instruction.argval)
            elif instruction.opname in {"LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"}:
                read.add(instruction.argval)
        for name in sorted(read.intersection(function.__globals__)):
            self._add(name, function.__globals__[name])
        self._add_items(f"{label}.__defaults__", function.__defaults__ or ())
        self.names |= read
        self.outer_names |= read

    def holds(self, *kinds: type) -> bool:
        return any(isinstance(value, kinds) for value in self.values.values())

    @property
    def packages(self) -> set[str]:
        return set(filter(None, map(package_of, self.values.values())))

    @property
    def with_variables(self) -> dict[str, Any]:
        """The values that are variables or hold some, such as layers, optimizers and metrics."""
        return {label: value for label, value in self.values.items() if holds_variables(value)}

    def _names_any(self, *attributes: str) -> bool:
        return not self.attributes.isdisjoint(attributes)

    @property
    def trains_by_keras(self) -> bool:
        """Whether it calls a model's own step."""
        has_model = any(is_a(value, "Model") for value in self.values.values())
        return has_model and self._names_any("train_on_batch", "train_step")

    @property
    def optimizes(self) -> bool:
        if self._names_any("apply_gradients") or self.trains_by_keras:
            return True
        has_optimizer = any(map(is_optimizer, self.values.values()))
        return has_optimizer and self._names_any("apply", "minimize")

    @property
    def differentiates(self) -> bool:
        return "GradientTape" in self.names or self._names_any("GradientTape", "gradient")

    @property
    def assigns(self) -> bool:
        return self._names_any(*_ASSIGNING) and bool(self.with_variables)

    @property
    def learns(self) -> bool:
        return self.optimizes or (self.differentiates and self.assigns)

    @property
    def learns_eagerly(self) -> bool:
        """Whether the learning is done outside any tf.function. Needs `following="python"`."""
        if self.differentiates:
            return True
        if self.trains_by_keras:  # `train_on_batch` makes a graph, and `train_step` does not
            return not self._names_any("train_on_batch")
        return not self.holds(Function)


def is_layer(value: Any) -> bool:
    return is_a(value, "layers.Layer")


def holds_variables(value: Any) -> bool:
    if isinstance(value, tf.Variable | keras.Variable | tf.Module):
        return True
    return is_optimizer(value) or is_a(value, "layers.Layer", "metrics.Metric")


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _member(holder: Any, name: str) -> Any:
    """Return an attribute, or a method of the user's. No property or `__getattr__` runs."""
    state = getattr(holder, "__dict__", {})
    if name in state:
        return state[name]
    member = inspect.getattr_static(type(holder), name, _ABSENT)
    member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    is_own_data = isinstance(member, int | float | list | dict) and package_of(holder) is None
    is_own_method = callable(member) and definition(member)
    return member if is_own_data or is_own_method else _ABSENT
