"""The lines of the user's source that findings point to."""

from typing import Any

from workbench.capture.origins import Origins, is_users, line_of
from workbench.compat.interfaces import LayerLike
from workbench.compat.libraries import is_a, is_from_keras
from workbench.protocol.rules import Where
from workbench.worker.editing.program import Program


def compile_line(origins: Origins) -> Where:
    """Return the last call of `compile`, or else the call of `fit`."""
    return line_of(*origins.compile[-1:], origins.fit)


def calls_of(origins: Origins, name: str) -> list[tuple[str, int]]:
    """Return each line that calls a function or a method of this name."""
    calls = Program(origins, has_labels=False).calls_of(name)
    return [(source.file, call.lineno) for source, call in calls]


def users_frame(op: Any) -> tuple[str, Where]:
    """Return the name of the user's innermost function that made the operation, and its line."""
    for frame in reversed(list(op.traceback)):
        if is_users(frame.filename):
            return frame.name, (frame.filename, frame.lineno)
    return "", None


def runs_users_code(layer: LayerLike) -> bool:
    """Return whether a line within the layer says more than the line that makes it."""
    return is_a(layer, "layers.Lambda") or not is_from_keras(type(layer))
