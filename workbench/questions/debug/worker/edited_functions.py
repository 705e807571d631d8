"""Run a patch's versions of the user's functions on a copy of live objects, which have no script to run again."""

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


def put_in_place(patch: Patch, origins: Origins, stack: contextlib.ExitStack) -> bool:
    """Give each function that the patch edits its new code until `stack` closes.

    Return whether there was one.
    """
    edited = {}
    for file, text in patch.sources.items():
        for old, new in zip(
            _functions_in(origins.sources[file], file), _functions_in(text, file), strict=True
        ):
            if (old.co_code, old.co_names) != (new.co_code, new.co_names):
                edited[_identity(old)] = new
    names = {code.co_name for code in edited.values()}
    alive = [
        each
        for each in gc.get_objects()
        if type(each) is types.FunctionType and each.__code__.co_name in names
    ]
    found = [function for function in alive if _identity(function.__code__) in edited]
    for function in found:
        stack.callback(setattr, function, "__code__", function.__code__)
        function.__code__ = edited[_identity(function.__code__)]
        for name, module in _MODULES.items():
            function.__globals__.setdefault(name, module)
    return bool(found)


def _identity(code: types.CodeType) -> tuple[str, str, int, tuple[str, ...]]:
    return (
        cell_label(code.co_filename) or code.co_filename,
        code.co_name,
        code.co_firstlineno,
        code.co_varnames,
    )


def _functions_in(text: str, file: str) -> Iterator[types.CodeType]:
    return _within(compile(text, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True))


def _within(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _within(constant)
