"""Digests of a snapshot's parts that are the same in every process, to compare two snapshots.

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

_WHOLE_BELOW = 2_000_000  # elements of an array
_SAMPLED = 2_000  # elements of a larger one
_INCIDENTAL = {"name", "seed"}  # Keras numbers names, and draws seeds


def structure(seen: Sequence[Any]) -> str:
    """Digest the layers, the stages and the user's code among the objects that were pickled."""
    functions = set()
    settings = []
    for each in seen:
        if isinstance(each, types.FunctionType) and is_users(each.__code__.co_filename):
            values = [(name, _plain(value)) for name, value in holdings(each)]
            functions.add(repr([_code(each.__code__), values]))
        elif isinstance(each, Stage) or is_a(each, "layers.Layer", "utils.Sequence"):
            settings.append(_settings(each))
    return _digest(map(str.encode, sorted(functions) + settings))


def content(seen: Sequence[Any]) -> str:
    """Digest the arrays among them. Large ones are sampled, so that this takes no time."""
    return _digest(_sample(each) for each in seen if isinstance(each, np.ndarray))


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _sample(array: Any) -> bytes:
    heading = ascii((array.shape, array.dtype)).encode()
    if array.size < _WHOLE_BELOW and array.dtype.kind in "fiub":
        return heading + bytes(array.tobytes())
    values = array.flat[:: max(1, array.size // _SAMPLED)]
    return heading + _plain(values.tolist()).encode()


def _code(code: types.CodeType) -> str:
    constants = [
        _code(each) if isinstance(each, types.CodeType) else _plain(each) for each in code.co_consts
    ]
    return repr((code.co_code, code.co_names, constants))


def _settings(part: Any) -> str:
    if isinstance(part, Stage):
        given = {name: value for name, value in part.arguments.items() if name not in _INCIDENTAL}
        return part.kind + _plain(given)
    names = {*inspect.signature(type(part).__init__).parameters, "loss", "_trainable"} - _INCIDENTAL
    given = {name: vars(part)[name] for name in sorted(names & vars(part).keys())}
    return type(part).__name__ + _plain(given)


def _plain(value: Any, depth: int = 4) -> str:
    """Write numbers and text by their value, and other objects by their name or their class's."""
    if isinstance(value, str | bytes | int | float | None):
        return ascii(value)
    if depth and isinstance(value, list | tuple | dict):
        items = list(value.items() if isinstance(value, dict) else value)
        return f"[{len(items)}: {', '.join(_plain(item, depth - 1) for item in items[:_SAMPLED])}]"
    named = value if isinstance(value, type | types.FunctionType) else type(value)
    return ascii(named.__name__)
