"""A result's warnings as Python warnings.

A cell that has shown one does not show it again with the result.
"""

import warnings
from typing import Any, cast

from workbench.compat.notebook import running_cell
from workbench.views.text import plain

_shown: dict[str, str] = {}  # for each warning that reached a cell, the run of that cell


def warn(message: str, stacklevel: int) -> None:
    """Warn, and note whether the warning got past the user's filters."""
    real = warnings.showwarning
    _, run = running_cell()

    def show(*args: Any, **kwargs: Any) -> None:
        if run:
            _shown[message] = run
        real(*args, **kwargs)

    warnings.showwarning = cast("Any", show)
    try:
        warnings.warn(plain(message), RuntimeWarning, stacklevel=stacklevel + 1)
    finally:
        warnings.showwarning = real


def shown_in_this_cell() -> list[str]:
    _, run = running_cell()
    return [message for message, its_run in _shown.items() if its_run == run]
