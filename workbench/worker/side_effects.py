"""What code does in Python besides computing, which a graph would do only while it is traced."""

import collections
import contextlib
import inspect
import io
import itertools
import pickle
import random
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.capture.loops.reach import Reach, holds_variables, is_pure, package_of
from workbench.capture.origins import is_users, place

State = dict[str, object]
_IMPURE_BUILTINS = frozenset({"print", "open", "input"})
_SAMPLED = 1000  # elements of an array


def python_state(roots: Mapping[str, Any]) -> State:
    """A summary of each value that the code reaches, by the expression that leads to it."""
    found = {name: summary(value) for name, value in Reach(roots).values.items()}
    drawn: Any = np.random.get_state()
    return found | {"np.random": (drawn[1].tobytes(), *drawn[2:]), "random": random.getstate()}


def changes(before: State, after: State, private_too: bool = False) -> list[str]:
    changed = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    return sorted(
        (name for name in changed if private_too or "._" not in name.replace(".__", ".")), key=len
    )


def summary(value: Any) -> object:
    if isinstance(value, str | bytes | int | float | np.generic):
        return repr(value)
    if isinstance(value, list | dict | set | collections.deque):
        return len(value)
    if isinstance(value, np.ndarray):
        return repr(value.flat[:: max(1, value.size // _SAMPLED)].tolist())
    if isinstance(value, tf.Tensor):
        return value.ref()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState | random.Random):
        return pickle.dumps(value)
    if isinstance(value, types.GeneratorType):
        return repr(
            [
                each
                for each in inspect.getgeneratorlocals(value).values()
                if isinstance(each, int | float)
            ]
        )
    if isinstance(value, itertools.count):
        return repr(value)
    return getattr(value, "trainable", None) if holds_variables(value) else None


@contextlib.contextmanager
def noting_calls(found: list[str]) -> Iterator[None]:
    """Add to `found` each call by the user's code of something that does more than compute, with its line."""

    def on_event(frame: types.FrameType, event: str, called: Any) -> None:
        caller = frame if event == "c_call" else frame.f_back if event == "call" else None
        if caller is None or not is_users(caller.f_code.co_filename):
            return
        if event == "c_call":
            name, package = called.__name__, package_of(called)
        elif is_users(frame.f_code.co_filename):
            return
        else:
            name, package = (
                frame.f_code.co_name,
                str(frame.f_globals.get("__name__")).partition(".")[0],
            )
        is_harmless = (
            package is None
            or is_pure(package)
            or package in {"workbench", "importlib", "_frozen_importlib"}
        )
        if not is_harmless or (event == "c_call" and name in _IMPURE_BUILTINS):
            found.append(f"`{name}` ({place(caller.f_code.co_filename, caller.f_lineno)})")

    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)


@contextlib.contextmanager
def printed_into(found: list[str]) -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()) as text:
        yield
    found += ["`print`"] if text.getvalue() else []
