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
def in_a_loop(applies: bool) -> Iterator[None]:
    """A loop has another remedy for what cannot be sent."""
    try:
        yield
    except WorkloadError as error:
        if not (applies and _REMEDY in str(error)):
            raise
        remedy = "Move its use out of the step, or open it within the function that uses it."
        raise WorkloadError(str(error).replace(_REMEDY, remedy)) from error


def unsendable(seen: Sequence[Any], error: Exception) -> WorkloadError:
    culprit = seen[-1]
    remedy = _REMEDY
    if isinstance(culprit, Opaque):
        stage = type(culprit.dataset).__name__.strip("_")
        return WorkloadError(
            f"The pipeline's stage {stage} cannot be sent to a worker ({error}). {remedy}"
        )
    kind = f"{type(culprit).__module__}.{type(culprit).__qualname__}".removeprefix("builtins.")
    for holder in reversed(seen):
        for name, value in holdings(holder):
            if _contains(value, culprit):
                sentence = (
                    f"{_described(holder)} uses `{name}`, a {kind}, which cannot be sent to a"
                    " worker."
                )
                return WorkloadError(f"{sentence} {remedy}")
    return WorkloadError(
        f"The workload holds a {kind}, which cannot be sent to a worker ({error}). {remedy}"
    )


def holdings(holder: Any) -> Iterator[tuple[str, Any]]:
    """The variables that a function uses, or the attributes of another object."""
    if isinstance(holder, types.FunctionType):
        code = holder.__code__
        nested = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        names = [
            name for part in (code, *nested) for name in part.co_names if name in holder.__globals__
        ]
        yield from ((name, holder.__globals__[name]) for name in names)
        for name, cell in zip(code.co_freevars, holder.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                yield name, cell.cell_contents
    elif isinstance(getattr(holder, "__dict__", None), dict):
        yield from vars(holder).items()


def _contains(value: Any, culprit: Any) -> bool:
    items = (
        value.values()
        if isinstance(value, dict)
        else value
        if isinstance(value, list | tuple)
        else ()
    )
    return value is culprit or any(item is culprit for item in items)


def _described(holder: Any) -> str:
    if isinstance(holder, types.FunctionType):
        code = in_its_cell(holder.__code__)
        return f"The function `{holder.__name__}` ({place(code.co_filename, code.co_firstlineno)})"
    name = vars(holder).get("name")
    return (
        f"The {type(holder).__name__} `{name}`"
        if isinstance(name, str)
        else f"A {type(holder).__name__} object"
    )
