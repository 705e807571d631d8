"""Name the object that could not be sent to a worker, and who holds it."""

import contextlib
import types
from collections.abc import Iterator, Sequence
from typing import Any

from workbench.capture.origins import in_its_cell, place
from workbench.compat.datasets import Opaque
from workbench.errors import WorkloadError

_REMEDY = (
    "Open or make it inside a function that builds the model or the data, and use"
    " Workbench.from_functions."
)


@contextlib.contextmanager
def in_a_loop() -> Iterator[None]:
    """Give the remedy that suits a loop, for what cannot be sent in this block."""
    try:
        yield
    except WorkloadError as error:
        if _REMEDY not in str(error):
            raise
        remedy = "Move its use out of the step, or open it within the function that uses it."
        raise WorkloadError(str(error).replace(_REMEDY, remedy)) from error


def unsendable(seen: Sequence[Any], error: Exception) -> WorkloadError:
    """Return the error for the last of the objects that a pickler has seen."""
    culprit = seen[-1]
    refusal = "cannot be sent to a worker"
    if isinstance(culprit, Opaque):
        stage = type(culprit.dataset).__name__.strip("_")
        return WorkloadError(f"The pipeline's stage {stage} {refusal} ({error}). {_REMEDY}")
    kind = f"{type(culprit).__module__}.{type(culprit).__qualname__}".removeprefix("builtins.")
    for holder in reversed(seen):
        for name, value in holdings(holder):
            if _contains(value, culprit):
                return WorkloadError(
                    f"{_described(holder)} uses `{name}`, a {kind}, which {refusal}. {_REMEDY}"
                )
    return WorkloadError(f"The workload holds a {kind}, which {refusal} ({error}). {_REMEDY}")


def holdings(holder: Any) -> Iterator[tuple[str, Any]]:
    """Yield the variables that a function uses, or the attributes of another object."""
    if isinstance(holder, types.FunctionType):
        for code in (holder.__code__, *holder.__code__.co_consts):
            for name in getattr(code, "co_names", ()):
                if name in holder.__globals__:
                    yield name, holder.__globals__[name]
        for name, cell in closure_of(holder):
            with contextlib.suppress(ValueError):  # an empty cell
                yield name, cell.cell_contents
    elif isinstance(getattr(holder, "__dict__", None), dict):
        yield from vars(holder).items()


def closure_of(function: types.FunctionType) -> Iterator[tuple[str, types.CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def _contains(value: Any, culprit: Any) -> bool:
    items = [value]
    if isinstance(value, dict):
        items += value.values()
    elif isinstance(value, list | tuple):
        items += value
    return any(item is culprit for item in items)


def _described(holder: Any) -> str:
    if isinstance(holder, types.FunctionType):
        code = in_its_cell(holder.__code__)
        return f"The function `{holder.__name__}` ({place(code.co_filename, code.co_firstlineno)})"
    name = vars(holder).get("name")
    if isinstance(name, str):
        return f"The {type(holder).__name__} `{name}`"
    return f"A {type(holder).__name__} object"
