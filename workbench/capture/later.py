"""The training that the user's code would go on to, read from the statements that have not run yet."""

import ast
import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from workbench.capture.loops import syntax
from workbench.capture.loops.reach import Reach, package_of
from workbench.capture.loops.running_loop import places_of, space_of, value_in
from workbench.capture.origins import definition
from workbench.capture.reading import argument, callee
from workbench.capture.watching import Running
from workbench.compat.libraries import is_a

Where = tuple[str, int]
_KERAS = frozenset({"keras", "tf_keras", "tensorflow"})
_OTHER_FITS = frozenset(
    {"sklearn", "scipy", "xgboost", "lightgbm", "catboost", "statsmodels", "umap"}
)
_OF_KERAS_FIT = frozenset(
    {"epochs", "steps_per_epoch", "validation_data", "validation_split", "initial_epoch"}
)
_MAKING_A_MODEL = frozenset(
    {"Sequential", "Model", "load_model", "clone_model", "applications", "compile"}
)


class Later:
    def __init__(self, frames: Sequence[Running], cells: Sequence[tuple[str, str]] = ()) -> None:
        """`cells` are the names and sources of a notebook's cells after the one that runs."""
        self._parts: list[tuple[str, list[ast.stmt], dict[str, Any]]] = []
        for running in reversed(frames):
            later = [
                statement for place in reversed(places_of(running)) for statement in place.later
            ]
            self._parts.append((running.site.file, later, space_of(running)))
        for name, source in cells:
            with contextlib.suppress(SyntaxError):
                self._parts.append((name, syntax.parsed(source).body, frames[0].frame.f_globals))

    def _code(self) -> Iterator[tuple[str, ast.AST, dict[str, Any]]]:
        """Each later statement, and each function that they name."""
        named = set(syntax.loaded(statement for _, block, _ in self._parts for statement in block))
        for file, block, space in self._parts:
            yield from (
                (file, each, space)
                for each in block
                if getattr(each, "name", None) in {None, *named}
            )
            for function in Reach.of(block, space).functions:
                if (
                    (where := definition(function))
                    and (node := syntax.function_def(function))
                    and node.name != "fit"
                ):
                    yield where[0], node, function.__globals__

    def fit(self) -> Where | None:
        code = list(self._code())
        nodes = [part for _, node, _ in code for part in ast.walk(node)]
        for file, node, space in code:
            for call in (
                part
                for part in ast.walk(node)
                if isinstance(part, ast.Call) and callee(part) == "fit"
            ):
                if isinstance(call.func, ast.Attribute) and _is_keras_fit(call, space, nodes):
                    return file, call.func.end_lineno or call.lineno
        return None

    def loop(self) -> Where | None:
        for file, node, space in self._code():
            for loop in (part for part in ast.walk(node) if isinstance(part, ast.For | ast.While)):
                if Reach.of(loop.body, space).learns:
                    return file, loop.lineno
        return None


def _is_keras_fit(call: ast.Call, space: dict[str, Any], later: list[ast.AST]) -> bool:
    """Judge by the object where that is known, and else by the arguments: scalers and estimators have `fit` too."""
    assert isinstance(call.func, ast.Attribute)
    if (known := _is_a_model(call.func.value, space, later)) is not None:
        return known
    owner = ast.unparse(call.func.value)
    is_compiled = any(
        isinstance(part, ast.Attribute) and ast.unparse(part) == f"{owner}.compile"
        for part in later
    )
    gets_a_dataset = Reach.of(call.args[:1], space, following="none").holds(tf.data.Dataset)
    return (
        is_compiled
        or gets_a_dataset
        or any(keyword.arg in _OF_KERAS_FIT for keyword in call.keywords)
    )


def _is_a_model(
    node: ast.expr, space: dict[str, Any], later: list[ast.AST], depth: int = 3
) -> bool | None:
    """Whether the expression gives a Keras model, or an object of the user's that holds one.

    None if it is unknown.
    """
    if isinstance(node, ast.Call):
        return _is_a_model(node.func, space, later, depth)
    root = next((part.id for part in ast.walk(node) if isinstance(part, ast.Name)), "")
    for part in later if depth else ():
        if isinstance(part, ast.Assign) and root in syntax.stored(part.targets):
            return _is_a_model(part.value, space, later, depth - 1)
        if isinstance(part, ast.ClassDef | ast.FunctionDef) and part.name == root:
            own_fits = [each for each in part.body if getattr(each, "name", "") == "fit"]
            return all(map(_calls_fit, own_fits)) and _uses_keras(Reach.of([part], space))
        if isinstance(part, ast.Import | ast.ImportFrom) and root in syntax.stored([part]):
            package = (getattr(part, "module", None) or part.names[0].name).partition(".")[0]
            return False if package in _OTHER_FITS else None
        if isinstance(part, ast.FunctionDef) and (given := _argument_for(root, part, node, later)):
            return _is_a_model(given, space, later, depth - 1)
    if (value := value_in(node, space)) is None:
        return None
    own_fit = inspect.getattr_static(value, "fit", None)
    if definition(own_fit) and not _calls_fit(syntax.function_def(own_fit)):
        return False
    if isinstance(value, type):
        return _is_a_model_class(value)
    if package_of(value) is None:
        return _uses_keras(Reach({"value": value}, ["fit"]))
    return is_a(value, "Model") or (inspect.isfunction(value) and package_of(value) in _KERAS)


def _calls_fit(method: ast.AST | None) -> bool:
    return method is not None and any(
        isinstance(part, ast.Call) and callee(part) == "fit" for part in ast.walk(method)
    )


def _is_a_model_class(cls: type) -> bool:
    if any(base.__name__ == "Model" and package_of(base) in _KERAS for base in cls.__mro__):
        return True
    methods = [
        method for base in cls.__mro__ if package_of(base) is None for method in vars(base).values()
    ]
    return _uses_keras(Reach({"methods": methods}))


def _argument_for(
    name: str, function: ast.FunctionDef, use: ast.expr, later: list[ast.AST]
) -> ast.expr | None:
    """Return what a later call passes for the parameter `name`, if `use` lies within this function."""
    parameters = [each.arg for each in function.args.args]
    if name not in parameters or use not in ast.walk(function):
        return None
    calls = (
        part
        for part in later
        if isinstance(part, ast.Call) and getattr(part.func, "id", "") == function.name
    )
    return next((argument(call, name, parameters.index(name)) for call in calls), None)


def _uses_keras(reach: Reach) -> bool:
    makes_one = reach.packages & _KERAS and (reach.attributes | reach.names) & _MAKING_A_MODEL
    return bool(makes_one) or any(is_a(value, "Model") for value in reach.values.values())
