"""Find the place for settings that must follow the environment variables, and precede TensorFlow's first operation."""

import ast
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from workbench.capture.loops.syntax import blocks_of
from workbench.capture.reading import end_of
from workbench.worker.editing.imports import imported_modules, imports_tensorflow, sets_environment
from workbench.worker.editing.scopes import FUNCTIONS, run_at_once
from workbench.worker.editing.source import Source

# Calls on these cannot start TensorFlow.
_INERT = frozenset(
    {"print", "os", "sys", "warnings", "logging", "np", "numpy", "random", "argparse", "Path"}
)


class _Step(NamedTuple):
    source: Source
    statement: ast.stmt


# A statement, after the blocks, calls and imports through which it is reached.
_Path = tuple[_Step, ...]


class Startup(NamedTuple):
    source: Source
    statement: ast.stmt
    is_after: bool  # whether the settings go after that statement, or before it


def find_startup(sources: list[Source], modules: Mapping[str, Source]) -> Startup:
    """Go through the statements in the order in which they run, up to the first that may start TensorFlow."""
    paths = [
        path for source in sources for path in _in_order(source, source.tree.body, (), modules)
    ]
    is_loaded = not any(
        imports_tensorflow(path[-1].statement) for path in paths if _is_simple(path)
    )
    preparing: _Path = ()  # the latest that the settings must follow
    starting: _Path = ()
    environments: list[_Path] = []
    for path in paths:
        statement = path[-1].statement
        if _is_simple(path) and sets_environment(statement):
            preparing = path
            environments.append(path)
        elif _is_simple(path) and imports_tensorflow(statement):
            # No helper needs to hold the settings.
            if not is_loaded or not preparing or len(path) <= len(preparing):
                preparing = path
            is_loaded = True
        elif is_loaded and _may_start(statement):
            starting = path
            break
    if not preparing:
        return Startup(*(starting or paths[-1])[0], is_after=not starting)
    depth = next(at for at, step in enumerate(preparing) if starting[at : at + 1] != (step,))
    source, statement = preparing[depth]
    if source not in sources and all(path[-1].source in sources for path in environments):
        importing = [step for step in preparing if step.source in sources]
        # The module that starts TensorFlow can stay as it is.
        return Startup(*importing[-1], is_after=False)
    block = source.scopes.places(statement)[-1].block
    is_in_another_branch = (
        starting[depth:]
        and starting[depth].source is source
        and starting[depth].statement not in block
    )
    if is_in_another_branch:
        return Startup(*starting[depth], is_after=False)
    for following in block[block.index(statement) + 1 :]:
        if (
            not isinstance(following, ast.Import | ast.ImportFrom)
            or _Step(source, following) in starting
        ):
            break
        statement = following
    return Startup(source, statement, is_after=True)


def _is_simple(path: _Path) -> bool:
    return not hasattr(path[-1].statement, "body")


def _in_order(
    source: Source, block: list[ast.stmt], outer: _Path, modules: Mapping[str, Source]
) -> Iterator[_Path]:
    for statement in block:
        path = (*outer, _Step(source, statement))
        entered = list(_entered(source, statement, modules))
        for other, body in entered:
            if not any(step.statement in body for step in path):  # which would be a recursion
                yield from _in_order(other, body, path, modules)
        if not _only_calls_own_function(source, statement):
            yield path
        if not isinstance(statement, FUNCTIONS):
            for inner in blocks_of(statement):
                yield from _in_order(source, inner, path, modules)


def _entered(
    source: Source, statement: ast.stmt, modules: Mapping[str, Source]
) -> Iterator[tuple[Source, list[ast.stmt]]]:
    """Yield the bodies of the user's modules that a statement imports, and of the functions that it runs."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        for name in imported_modules(statement):
            if name in modules:
                yield modules[name], modules[name].tree.body
    for call in sorted(_own_calls(statement), key=end_of):
        for named in (call.func, *call.args[:1]):  # the second as in `app.run(main)`
            if function := _function_named(source, named):
                yield source, function.body


def _function_named(source: Source, node: ast.expr) -> ast.FunctionDef | None:
    bindings: list[ast.AST] = []
    if isinstance(node, ast.Name):
        bindings = source.scopes.bindings(node.id, node)
    elif isinstance(node, ast.Attribute):
        methods = source.scopes.all_bindings(node.attr)
        bindings = [
            method for method in methods if isinstance(source.scopes.parents[method], ast.ClassDef)
        ]
    if bindings and isinstance(bindings[0], ast.ClassDef):
        bindings = source.scopes.bound_in(bindings[0], "__init__")
    return next((binding for binding in bindings if isinstance(binding, ast.FunctionDef)), None)


def _only_calls_own_function(source: Source, statement: ast.stmt) -> bool:
    """A class does not count: it may derive from one of Keras's."""
    called = [_function_named(source, call.func) for call in _own_calls(statement)]
    return bool(called) and all(function and function.name != "__init__" for function in called)


def _own_calls(statement: ast.stmt) -> list[ast.Call]:
    """Return the calls of a statement, without those in its blocks."""
    parts = [
        part
        for part in ast.iter_child_nodes(statement)
        if not isinstance(part, ast.stmt | ast.excepthandler)
    ]
    return [node for part in parts for node in run_at_once(part) if isinstance(node, ast.Call)]


def _may_start(statement: ast.stmt) -> bool:
    return any(
        ast.unparse(call.func).partition(".")[0] not in _INERT for call in _own_calls(statement)
    )
