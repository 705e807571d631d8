"""The training that the user's code would go on to, read from the statements that have not run yet."""

import ast
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from workbench.capture.loops import syntax
from workbench.capture.loops.reach import Reach, package_of
from workbench.capture.loops.running_loop import places_of, space_of, value_in
from workbench.capture.origins import definition
from workbench.capture.reading import callee
from workbench.capture.watching import Running
from workbench.compat.libraries import is_a

Where = tuple[str, int]
_KERAS = frozenset({"keras", "tf_keras", "tensorflow"})
_OTHER_FITS = frozenset({"sklearn", "scipy", "xgboost", "lightgbm", "catboost", "statsmodels", "umap"})


class Later:
    def __init__(self, frames: Sequence[Running], cells: Sequence[tuple[str, str]] = ()) -> None:
        """`cells` are the names and sources of a notebook's cells after the one that runs."""
        self._parts: list[tuple[str, list[ast.stmt], dict[str, Any]]] = []
        for running in reversed(frames):
            later = [statement for place in reversed(places_of(running)) for statement in place.later]
            self._parts.append((running.site.file, later, space_of(running)))
        for name, source in cells:
            with contextlib.suppress(SyntaxError):
                self._parts.append((name, syntax.parsed(source).body, frames[0].frame.f_globals))

    def _code(self) -> Iterator[tuple[str, ast.AST, dict[str, Any]]]:
        """Each later statement, and each function that they name."""
        named = set(syntax.loaded(statement for _, block, _ in self._parts for statement in block))
        for file, block, space in self._parts:
            yield from ((file, each, space) for each in block if getattr(each, "name", None) in {None, *named})
            for function in Reach.of(block, space).functions:
                if (where := definition(function)) and (node := syntax.function_def(function)) and node.name != "fit":
                    yield where[0], node, function.__globals__

    def fit(self) -> Where | None:
        code = list(self._code())
        nodes = [part for _, node, _ in code for part in ast.walk(node)]
        for file, node, space in code:
            for call in (part for part in ast.walk(node) if isinstance(part, ast.Call) and callee(part) == "fit"):
                if isinstance(call.func, ast.Attribute) and _may_be_a_model(call.func.value, space, nodes):
                    return file, call.func.end_lineno or call.lineno
        return None

    def loop(self) -> Where | None:
        for file, node, space in self._code():
            for loop in (part for part in ast.walk(node) if isinstance(part, ast.For | ast.While)):
                if Reach.of(loop.body, space).learns:
                    return file, loop.lineno
        return None


def _may_be_a_model(node: ast.expr, space: dict[str, Any], later: list[ast.AST], depth: int = 3) -> bool:
    """True unless it is known to be something else with a `fit`, such as an estimator of scikit-learn."""
    root = next((part.id for part in ast.walk(node) if isinstance(part, ast.Name)), "")
    for part in later if depth else ():
        if isinstance(part, ast.Assign) and root in syntax.stored(part.targets):
            return _may_be_a_model(getattr(part.value, "func", part.value), space, later, depth - 1)
        if isinstance(part, ast.Import | ast.ImportFrom) and root in syntax.stored([part]):
            return (getattr(part, "module", None) or part.names[0].name).partition(".")[0] not in _OTHER_FITS
    if (value := value_in(getattr(node, "func", node), space)) is None or is_a(value, "Model"):
        return True
    return callable(value) and package_of(value) in {None, *_KERAS}
