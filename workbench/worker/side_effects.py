"""What code does in Python besides computing, which a graph would do only while it is traced."""

import collections
import contextlib
import inspect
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

State = dict[str, object]  # a summary of each value, by the expression that leads to it
_IMPURE_BUILTINS = {"print", "open", "input"}
_HARMLESS_PACKAGES = {"workbench", "importlib", "_frozen_importlib"}
_SAMPLED = 1000  # elements of an array


def python_state(roots: Mapping[str, Any]) -> State:
    """Return the state of all that the code reaches, and of the global random generators."""
    found = {name: summary(value) for name, value in Reach(roots).values.items()}
    numpy: Any = np.random.get_state()
    return found | {"np.random": (numpy[1].tobytes(), numpy[2:]), "random": random.getstate()}


def changes(before: State, after: State, private_too: bool = False) -> list[str]:
    """Return the expressions whose values differ, shortest first."""
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    if not private_too:  # `.__name` still counts
        changed = [name for name in changed if "._" not in name.replace(".__", ".")]
    return sorted(changed, key=len)


def summary(value: Any) -> object:
    """Return something small that changes when the value does."""
    if isinstance(value, str | bytes | int | float | np.generic | itertools.count):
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
        variables = inspect.getgeneratorlocals(value).values()
        return repr([each for each in variables if isinstance(each, int | float)])
    return getattr(value, "trainable", None) if holds_variables(value) else None


@contextlib.contextmanager
def impure_calls() -> Iterator[list[str]]:
    """Give a list of the user's calls within the block that do more than compute, with lines."""
    found = []

    def on_event(frame: types.FrameType, event: str, called: Any) -> None:
        is_builtin = event == "c_call"
        if is_builtin:
            caller = frame
        elif event == "call" and frame.f_back and not is_users(frame.f_code.co_filename):
            caller = frame.f_back
        else:
            return
        if not is_users(caller.f_code.co_filename):
            return
        if is_builtin:
            name = called.__name__
            package = package_of(called)
        else:
            name = frame.f_code.co_name
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_harmless = package is None or is_pure(package) or package in _HARMLESS_PACKAGES
        if not is_harmless or (is_builtin and name in _IMPURE_BUILTINS):
            found.append(f"`{name}` ({place(caller.f_code.co_filename, caller.f_lineno)})")

    sys.setprofile(on_event)
    try:
        yield found
    finally:
        sys.setprofile(None)
