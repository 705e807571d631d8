"""Run a patch's versions of the user's functions, for live objects, which have no script."""

import ast
import contextlib
import gc
import types
from collections.abc import Iterator

import keras
import tensorflow as tf

from workbench.capture.origins import Origins, cell_label
from workbench.protocol.patch import Patch

# A copy of a function has only the globals that its old code used.
_MODULES = {"keras": keras, "tf": tf}


@contextlib.contextmanager
def edited_functions(patch: Patch, origins: Origins) -> Iterator[int]:
    """Within the block, give each function that the patch edits its new code. Yield their count."""
    edited = {}
    for file, text in patch.sources.items():
        originals = _functions_in(origins.sources[file], file)
        for old, new in zip(originals, _functions_in(text, file), strict=True):
            if (old.co_code, old.co_names) != (new.co_code, new.co_names):
                edited[_identity(old)] = new
    names = {code.co_name for code in edited.values()}
    functions = (each for each in gc.get_objects() if type(each) is types.FunctionType)
    alive = [each for each in functions if each.__code__.co_name in names]
    found = [function for function in alive if _identity(function.__code__) in edited]
    with contextlib.ExitStack() as stack:
        for function in found:
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = edited[_identity(function.__code__)]
            for name, module in _MODULES.items():
                function.__globals__.setdefault(name, module)
        yield len(found)


def _identity(code: types.CodeType) -> tuple[str, str, int, tuple[str, ...]]:
    file = cell_label(code.co_filename) or code.co_filename
    return file, code.co_name, code.co_firstlineno, code.co_varnames


def _functions_in(text: str, file: str) -> Iterator[types.CodeType]:
    return _within(compile(text, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True))


def _within(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _within(constant)
