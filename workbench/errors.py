"""This package's errors, and how a fault of ours is told from a mistake of the user's."""

import logging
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
    """The model, data or script cannot be taken or trained. The message names the object and the remedy.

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
        self.details, self.is_internal_error = details, is_internal_error


def is_expected(error: BaseException) -> bool:
    """Whether an error in the kernel is the user's or the system's to fix, and not a bug of ours."""
    return isinstance(error, UserError | OSError) and not getattr(error, "is_internal_error", False)


def details_of(error: BaseException) -> str:
    """The traceback: the worker's, if the error came from one."""
    return getattr(error, "details", "") or "".join(traceback.format_exception(error))


def internal_message(error: BaseException) -> str:
    """The message for a bug of ours: what went wrong, where in our code, and what the user can do."""
    stack = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in stack if Path(frame.filename).is_relative_to(PACKAGE)]
    where = (
        f" at {Path(frames[-1].filename).relative_to(PACKAGE.parent)}:{frames[-1].lineno}"
        if frames
        else ""
    )
    cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(" .:")
    return (
        f"Internal error in tf-workbench{where}: {cause}. This is our bug, and no mistake in your"
        " code. Please report it with the traceback, which is in the result's `details` and in the"
        " output of --verbose."
    )


def message_for(error: Exception) -> str:
    """The text that the panel or the command line shows for a caught error.

    The traceback goes to the log.
    """
    _logger.log(logging.DEBUG if is_expected(error) else logging.ERROR, "%s", details_of(error))
    return str(error) if isinstance(error, UserError | OSError) else internal_message(error)
