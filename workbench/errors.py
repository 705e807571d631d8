"""This package's errors, and how a fault of ours is told from a mistake of the user's."""

import logging
import re
import traceback
from pathlib import Path

PACKAGE = Path(__file__).parent
_logger = logging.getLogger(__name__)


class UserError(Exception):
    """Raised on purpose, with a message that names the cause and the remedy."""


class BadValueError(UserError, ValueError):
    """An argument or a file has a value that cannot be used."""


class BadTypeError(UserError, TypeError):
    """An argument is of the wrong type."""


class WorkloadError(UserError):
    """The model, data or script cannot be taken or trained.

    The message names the object and the remedy.

    Attributes:
        details: The worker's traceback and the end of its log, if the error came from a worker.
        is_internal_error: Whether the fault lies in tf-workbench, and not in your code.

    Example:
        ```python
        try:
            wb.Workbench.from_script("missing.py")
        except wb.WorkloadError as error:
            print(error, error.details)
        ```
    """

    __module__ = "workbench"

    def __init__(self, *args: object, details: str = "", is_internal_error: bool = False) -> None:
        super().__init__(*args)
        self.details = details
        self.is_internal_error = is_internal_error


def place_text(file: str, line: int | None, quote: str = "") -> str:
    """Word a place in the user's code: `train.py:19` or `cell 4, line 2`, and then any quote."""
    is_cell = re.fullmatch(r"cell \d+|a cell", file)
    place = f"{file}, line {line}" if is_cell else f"{Path(file).name}:{line}"
    return f'{place}, "{quote}"' if quote else place


def is_expected(error: BaseException) -> bool:
    """Return whether an error in the kernel is the user's or the system's, and no bug of ours."""
    return isinstance(error, UserError | OSError) and not getattr(error, "is_internal_error", False)


def details_of(error: BaseException) -> str:
    """Return the traceback: the worker's, if the error came from one."""
    return getattr(error, "details", "") or "".join(traceback.format_exception(error))


def internal_message(error: BaseException) -> str:
    """Word a bug of ours: what went wrong, where in our code, and what the user can do."""
    where = ""
    for frame in traceback.extract_tb(error.__traceback__):
        file = Path(frame.filename)
        if file.is_relative_to(PACKAGE):
            where = f" at {file.relative_to(PACKAGE.parent)}:{frame.lineno}"
    cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(" .:")
    return (
        f"Internal error in tf-workbench{where}: {cause}. This is our bug, and no mistake in your"
        " code. Please report it with the traceback, which is in the result's `details` and in the"
        " output of --verbose."
    )


def message_for(error: Exception) -> str:
    """Log the traceback, and return the text that the panel or the command line shows."""
    _logger.log(logging.DEBUG if is_expected(error) else logging.ERROR, "%s", details_of(error))
    return str(error) if isinstance(error, UserError | OSError) else internal_message(error)
