"""The training that the user's code would go on to, read from the statements that have not run.

A dry run cannot tell this, since the answer decides which training the snapshot is taken of.
"""

import ast
import contextlib
import importlib.machinery
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from workbench.capture.loops import syntax
from workbench.capture.loops.reach import Reach, package_of
from workbench.capture.loops.running_loop import places_of, space_of, value_in
from workbench.capture.origins import Line, definition, is_users
from workbench.capture.reading import argument, callee, find_all
from workbench.capture.watching import Running
from workbench.compat import libraries
from workbench.compat.libraries import is_a

Namespace = dict[str, Any]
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
_SIGNS_OF_TRAINING = frozenset({"GradientTape", "apply_gradients", "train_on_batch"})
_TRAINING_LIBRARIES = frozenset({"keras_tuner", "scikeras", "scikeras.wrappers", "autokeras"})


class Later:
    def __init__(
        self, frames: Sequence[Running], cells: Sequence[tuple[str, str]], repeats: bool = False
    ) -> None:
        """`cells` are the names and sources of a notebook's cells after the one that runs.

        With `repeats`, the running statements count too, since a loop may come back to them.
        """
        blocks = []
        for running in reversed(frames):
            block = [each for place in reversed(places_of(running)) for each in place.later]
            if repeats:
                places = places_of(running)
                block += syntax.loops_among(places)[:1] or [each.statement for each in places[-1:]]
            blocks.append((running.site.file, block, space_of(running)))
        for name, source in cells:
            with contextlib.suppress(SyntaxError):
                blocks.append((name, syntax.parsed(source).body, frames[0].frame.f_globals))
        used = set(syntax.loaded(statement for _, block, _ in blocks for statement in block))
        # Each later statement, and each function that they name, with its file and namespace.
        self._code: list[tuple[str, ast.AST, Namespace]] = []
        for file, block, space in blocks:
            for statement in block:
                if not hasattr(statement, "name") or statement.name in used:
                    self._code.append((file, statement, space))
            for function in Reach.of(block, space).functions:
                where = definition(function)
                node = syntax.function_def(function)
                if where and node and node.name != "fit":
                    self._code.append((where[0], node, function.__globals__))

    def fit(self) -> Line | None:
        later = find_all(ast.AST, *(node for _, node, _ in self._code))
        for file, node, space in self._code:
            for call in _fits_in(node):
                if _is_keras_fit(call, space, later):
                    return file, call.func.end_lineno or call.lineno
        return None

    def loop(self) -> Line | None:
        for file, node, space in self._code:
            for loop in ast.walk(node):
                if isinstance(loop, ast.For | ast.While) and Reach.of(loop.body, space).learns:
                    return file, loop.lineno
        return None

    def may_train(self) -> bool:
        """Return whether there is any sign of a training, also in code not yet defined."""
        nodes = [node for _, node, _ in self._code]
        names = {node.attr for node in find_all(ast.Attribute, *nodes)}.union(syntax.loaded(nodes))
        modules = [alias.name for node in find_all(ast.Import, *nodes) for alias in node.names]
        modules += [node.module or "" for node in find_all(ast.ImportFrom, *nodes)]
        if names & _SIGNS_OF_TRAINING or any(map(_is_unread_module, modules)):
            return True
        packages = {package_of(space.get(name)) for _, _, space in self._code for name in names}
        is_trained_by_library = not _TRAINING_LIBRARIES.isdisjoint([*modules, *packages])
        is_searched = "search" in names and "keras_tuner" in sys.modules
        return is_trained_by_library or is_searched or bool(self.fit() or self.loop())


def _is_unread_module(name: str) -> bool:
    """Return whether it is a module of the user's that has not been imported yet."""
    package = name.partition(".")[0]
    if not package or name in sys.modules:
        return False
    spec = importlib.machinery.PathFinder.find_spec(package)
    if not spec:
        return False
    return any(map(is_users, spec.submodule_search_locations or [spec.origin or ""]))


def _fits_in(node: ast.AST | None) -> list[ast.Call]:
    return [call for call in find_all(ast.Call, node) if callee(call) == "fit"]


def _is_keras_fit(call: ast.Call, space: Namespace, later: list[ast.AST]) -> bool:
    """Tell it from a scaler's or an estimator's: by the object if it is known, else by its use."""
    if not isinstance(call.func, ast.Attribute):
        return False
    is_a_model = _is_a_model(call.func.value, space, later)
    if is_a_model is not None:
        return is_a_model
    compiling = f"{ast.unparse(call.func.value)}.compile"
    return (
        any(isinstance(part, ast.Attribute) and ast.unparse(part) == compiling for part in later)
        or Reach.of(call.args[:1], space, following="none").holds(tf.data.Dataset)
        or any(keyword.arg in _OF_KERAS_FIT for keyword in call.keywords)
    )


def _is_a_model(
    node: ast.expr, space: Namespace, later: list[ast.AST], depth: int = 3
) -> bool | None:
    """Tell whether the expression gives a Keras model, or an object of the user's that holds one.

    None if it is unknown. `depth` is the number of later bindings that may still be followed.
    """
    if isinstance(node, ast.Call):
        return _is_a_model(node.func, space, later, depth)
    root = next((name.id for name in find_all(ast.Name, node)), "")
    for part in later if depth else ():
        match part:
            case ast.Assign() if root in syntax.stored(part.targets):
                return _is_a_model(part.value, space, later, depth - 1)
            case ast.ClassDef() | ast.FunctionDef() if part.name == root:
                own_fits = [each for each in part.body if getattr(each, "name", "") == "fit"]
                return all(map(_fits_in, own_fits)) and _uses_keras(Reach.of([part], space))
            case ast.Import() | ast.ImportFrom() if root in syntax.stored([part]):
                module = getattr(part, "module", None) or part.names[0].name
                return False if module.partition(".")[0] in _OTHER_FITS else None
            case ast.FunctionDef() if given := _argument_for(root, part, node, later):
                return _is_a_model(given, space, later, depth - 1)
    value = value_in(node, space)
    return None if value is None else _gives_a_model(value)


def _gives_a_model(value: Any) -> bool:
    """Tell the same of an object that exists already, or of a class or function that makes one."""
    own_fit = inspect.getattr_static(value, "fit", None)
    if definition(own_fit) and not _fits_in(syntax.function_def(own_fit)):
        return False
    if isinstance(value, type):
        if any(issubclass(value, library.Model) for library in libraries.loaded()):
            return True
        own_classes = [base for base in value.__mro__ if package_of(base) is None]
        return _uses_keras(Reach({"methods": [dict(vars(base)) for base in own_classes]}))
    if package_of(value) is None:
        return _uses_keras(Reach({"value": value}, ["fit"]))
    return is_a(value, "Model") or (inspect.isfunction(value) and package_of(value) in _KERAS)


def _argument_for(
    name: str, function: ast.FunctionDef, use: ast.expr, later: list[ast.AST]
) -> ast.expr | None:
    """Return what a later call passes for the parameter `name`, if `use` is in this function."""
    parameters = [each.arg for each in function.args.args]
    if name in parameters and use in ast.walk(function):
        for call in later:
            if isinstance(call, ast.Call) and ast.unparse(call.func) == function.name:
                return argument(call, name, parameters.index(name))
    return None


def _uses_keras(reach: Reach) -> bool:
    makes_one = reach.packages & _KERAS and (reach.attributes | reach.names) & _MAKING_A_MODEL
    return bool(makes_one) or any(is_a(value, "Model") for value in reach.values.values())
