"""Digests of a snapshot's parts that are the same in every process, to tell whether two snapshots hold the same.

A pickle will not do: it holds object ids, file names and the numbers that Keras gives to names.
"""

import hashlib
import inspect
import types
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from workbench.capture.blame import holdings
from workbench.capture.origins import is_users
from workbench.capture.stages import Stage
from workbench.compat.libraries import is_a

_WHOLE_BELOW, _SAMPLED = 2_000_000, 2_000  # elements of an array
_INCIDENTAL = {"name", "seed"}  # Keras numbers names, and draws seeds


def structure(seen: Sequence[Any]) -> str:
    """Of the layers, the stages and the user's code among the objects that were pickled."""
    functions = {
        repr([_code(each.__code__), [(name, _plain(value)) for name, value in holdings(each)]])
        for each in seen
        if isinstance(each, types.FunctionType) and is_users(each.__code__.co_filename)
    }
    parts = (
        each
        for each in seen
        if isinstance(each, Stage) or is_a(each, "layers.Layer", "utils.Sequence")
    )
    return _digest(text.encode() for text in [*sorted(functions), *map(_settings, parts)])


def content(seen: Sequence[Any]) -> str:
    """Of the arrays among them. Large ones are sampled, so that this costs a snapshot no time."""
    return _digest(_sample(each) for each in seen if isinstance(each, np.ndarray))


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _sample(array: Any) -> bytes:
    whole = array.size < _WHOLE_BELOW and array.dtype.kind in "fiub"
    values = array if whole else array.flat[:: max(1, array.size // _SAMPLED)]
    return ascii((array.shape, array.dtype)).encode() + (
        values.tobytes() if whole else _plain(values.tolist()).encode()
    )


def _code(code: types.CodeType) -> str:
    constants = [
        _code(each) if isinstance(each, types.CodeType) else _plain(each) for each in code.co_consts
    ]
    return repr((code.co_code, code.co_names, constants))


def _settings(part: Any) -> str:
    if isinstance(part, Stage):
        return part.kind + _plain(
            {name: value for name, value in part.arguments.items() if name not in _INCIDENTAL}
        )
    names = {*inspect.signature(type(part).__init__).parameters, "loss", "_trainable"} - _INCIDENTAL
    return type(part).__name__ + _plain(
        {name: vars(part)[name] for name in sorted(names & vars(part).keys())}
    )


def _plain(value: Any, depth: int = 4) -> str:
    """Numbers and text by their value, and any other object by its name or that of its class."""
    if isinstance(value, str | bytes | int | float | None):
        return ascii(value)
    if depth and isinstance(value, list | tuple | dict):
        items = list(value.items() if isinstance(value, dict) else value)
        return f"[{len(items)}: {', '.join(_plain(item, depth - 1) for item in items[:_SAMPLED])}]"
    return ascii(
        value.__name__ if isinstance(value, type | types.FunctionType) else type(value).__name__
    )
