"""Find the place for settings of the process, such as the number of threads.

They must follow the user's environment variables and the import of TensorFlow, and precede its
first operation.
"""

import ast
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from workbench.capture.loops.syntax import FUNCTIONS, Place, blocks_of, is_compound
from workbench.capture.reading import end_of
from workbench.worker.editing.imports import imported_modules, imports_tensorflow, sets_environment
from workbench.worker.editing.scopes import run_at_once
from workbench.worker.editing.source import At, Source

# Calls on these cannot start TensorFlow.
_INERT = {"print", "os", "sys", "warnings", "logging", "np", "numpy", "random", "argparse", "Path"}


class _Frame(NamedTuple):
    source: Source
    statement: ast.stmt


# The blocks, calls and imports through which a statement is reached, and last that statement.
_Stack = tuple[_Frame, ...]


class Startup(NamedTuple):
    source: Source
    statement: ast.stmt
    is_after: bool  # whether the settings go after that statement, or before it


def find_startup(sources: list[Source], modules: Mapping[str, Source]) -> Startup:
    """Return the place in these sources, or in one of the user's modules that they import."""
    stacks: list[_Stack] = []
    for source in sources:
        stacks += _in_running_order(source, source.tree.body, (), modules)
    preparing, starting = _around_the_start(stacks)
    if not preparing:
        source, outermost = (starting or stacks[-1])[0]
        return Startup(source, outermost, is_after=not starting)

    # The settings go where the two stacks part.
    depth = 0
    while starting[: depth + 1] == preparing[: depth + 1]:
        depth += 1
    source, statement = preparing[depth]
    modules_set_environment = any(
        stack[-1].source not in sources and _is_simple_and(sets_environment, stack)
        for stack in stacks[: stacks.index(preparing) + 1]
    )
    if source not in sources and not modules_set_environment:
        # The module that starts TensorFlow can stay as it is: the settings precede its import.
        importing = [frame for frame in preparing if frame.source in sources][-1]
        return Startup(*importing, is_after=False)
    place = source.scopes.places(statement)[-1]
    for frame in starting[depth : depth + 1]:
        if frame.source is source and frame.statement not in place.block:  # in another branch
            return Startup(*frame, is_after=False)
    return Startup(source, _last_of_imports(source, place, starting), is_after=True)


def _around_the_start(stacks: list[_Stack]) -> tuple[_Stack, _Stack]:
    """Return the last statement that the settings must follow, and the first that they precede.

    The stack of either is empty if there is none.
    """
    is_imported = not any(_is_simple_and(imports_tensorflow, stack) for stack in stacks)
    preparing: _Stack = ()
    for stack in stacks:
        if _is_simple_and(sets_environment, stack):
            preparing = stack
        elif _is_simple_and(imports_tensorflow, stack):
            # A further import within a helper is no reason to put the settings there.
            if not is_imported or not preparing or len(stack) <= len(preparing):
                preparing = stack
            is_imported = True
        elif is_imported and _may_start_tensorflow(stack[-1].statement):
            return preparing, stack
    return preparing, ()


def _is_simple_and(test: Callable[[ast.stmt], bool], stack: _Stack) -> bool:
    """Test a statement, unless it has blocks, whose statements have stacks of their own."""
    statement = stack[-1].statement
    return not is_compound(statement) and test(statement)


def _last_of_imports(source: Source, place: Place, starting: _Stack) -> ast.stmt:
    """Return the statement, or the last of the harmless imports that directly follow it."""
    last = place.statement
    for following in place.later:
        is_import = isinstance(following, ast.Import | ast.ImportFrom)
        if not is_import or (source, following) in starting:
            break
        last = following
    return last


def _in_running_order(
    source: Source, block: list[ast.stmt], outer: _Stack, modules: Mapping[str, Source]
) -> Iterator[_Stack]:
    for statement in block:
        stack = (*outer, _Frame(source, statement))
        for other, body in _bodies_entered(source, statement, modules):
            is_recursion = any(frame.statement in body for frame in stack)
            if not is_recursion:
                yield from _in_running_order(other, body, stack, modules)
        if not _only_calls_own_functions(source, statement):
            yield stack
        if not isinstance(statement, FUNCTIONS):
            for inner in blocks_of(statement):
                yield from _in_running_order(source, inner, stack, modules)


def _bodies_entered(
    source: Source, statement: ast.stmt, modules: Mapping[str, Source]
) -> Iterator[tuple[Source, list[ast.stmt]]]:
    """Yield the bodies of the user's modules and functions that a statement imports or calls."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        for name in imported_modules(statement):
            if name in modules:
                yield modules[name], modules[name].tree.body
    for call in sorted(_own_calls(statement), key=end_of):
        for named in (call.func, *call.args[:1]):  # the second as in `app.run(main)`
            if function := _function_named(source, named):
                yield source, function.body


def _function_named(source: Source, node: ast.expr) -> ast.FunctionDef | None:
    """Return the user's function, method or `__init__` that an expression probably means."""
    bindings = []
    if isinstance(node, ast.Name):
        bindings = source.scopes.bindings(node.id, node)
    elif isinstance(node, ast.Attribute):
        named = source.scopes.all_bindings(node.attr)
        bindings = [each for each in named if isinstance(At(source, each).parent, ast.ClassDef)]
    if bindings and isinstance(bindings[0], ast.ClassDef):
        bindings = source.scopes.bound_in(bindings[0], "__init__")
    return next((binding for binding in bindings if isinstance(binding, ast.FunctionDef)), None)


def _only_calls_own_functions(source: Source, statement: ast.stmt) -> bool:
    """Return whether it calls only the user's functions. A class may derive from one of Keras's."""
    called = [_function_named(source, call.func) for call in _own_calls(statement)]
    return bool(called) and all(function and function.name != "__init__" for function in called)


def _own_calls(statement: ast.stmt) -> list[ast.Call]:
    """Return the calls of a statement, without those in its blocks."""
    calls = []
    for child in ast.iter_child_nodes(statement):
        if not isinstance(child, ast.stmt | ast.excepthandler):
            calls += [node for node in run_at_once(child) if isinstance(node, ast.Call)]
    return calls


def _may_start_tensorflow(statement: ast.stmt) -> bool:
    owners = {ast.unparse(call.func).partition(".")[0] for call in _own_calls(statement)}
    return not owners <= _INERT
