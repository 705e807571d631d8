"""Tell an error of our own code from one of the user's, by the frames that it passed through."""

import re
import sys
import traceback
import types

from workbench.capture.origins import is_users
from workbench.compat.libraries import is_a
from workbench.errors import UserError

# The file name under which code that we wrote for the user runs.
GENERATED = "<string of a rewrite>"
# Python raises these errors in the caller's frame.
_BAD_CALL = re.compile(
    r"\(\) (missing \d|takes |got (an unexpected|multiple))|object is not callable"
)
_BAD_USE = re.compile(
    r"[Gg]ot an unexpected keyword argument|Missing required positional|module .* has no attribute"
)
# An error within one of these is the fault of whoever called it.
_HELPING_PACKAGES = sys.stdlib_module_names | {"numpy", "scipy", "pandas"}
_PARTS_OF_A_MODEL = ("layers.Layer", "losses.Loss", "metrics.Metric", "optimizers.Optimizer")

_NEVER_OURS = (UserError, OSError, MemoryError, SystemExit, UnicodeError, ImportError)


def is_internal(error: BaseException) -> bool:
    """Tell whether our code raised it by accident, and not the user's or a library that runs it."""
    if isinstance(error, SyntaxError):
        return error.filename == GENERATED
    if isinstance(error, _NEVER_OURS):
        return False
    if _is_of_generated_code(error):
        return True
    if isinstance(error, TypeError) and _BAD_CALL.search(str(error)):
        return False  # mypy checks the calls of our own functions, so this is one of the user's
    for frame in _innermost_first(error):
        if is_users(frame.f_code.co_filename):
            return False
        if _package(frame) not in _HELPING_PACKAGES:
            return _package(frame) == "workbench"
    return False


def is_wrong_call_of_a_library(error: BaseException) -> bool:
    """Tell whether our code called something that a library lacks, or with the wrong arguments.

    This holds only where the user's own functions are known to take their arguments, as in the
    proof of a rewrite.
    """
    sounds_like_it = _BAD_CALL.search(str(error)) or _BAD_USE.search(str(error))
    if not (isinstance(error, TypeError | AttributeError) and sounds_like_it):
        return False
    if any(map(is_users, _files_in_text(error))):
        return False
    for frame in _innermost_first(error):
        if _runs_users_code(frame):
            return False
        if _package(frame) == "workbench":
            return not _names_users_function(error, frame)
    return False


def _is_of_generated_code(error: BaseException) -> bool:
    """Tell whether generated code failed, itself or in a library, with no user's code within it."""
    # The package `concurrent` passes on another process's error.
    if files := _files_in_text(error):
        responsible = [
            file for file in files if file == GENERATED or is_users(file) or "concurrent" in file
        ]
        return responsible[-1:] == [GENERATED]
    for frame in _innermost_first(error):
        if frame.f_code.co_filename == GENERATED:
            return True
        if _runs_users_code(frame) or _package(frame) == "concurrent":
            return False
    return False


def _files_in_text(error: BaseException) -> list[str]:
    """Return the files in a quoted traceback, as an error from a pipeline or a trace has one."""
    quoted = re.split(r"Traceback \(most recent call last\)|in user code:", str(error))[1:]
    return re.findall(r'File "([^"]+)", line \d+', quoted[-1]) if quoted else []


def _runs_users_code(frame: types.FrameType) -> bool:
    if _package(frame) in {"keras", "tf_keras"} and frame.f_code.co_name == "error_handler":
        return True  # it has removed the frames of the layer or model that it called
    owner = frame.f_locals.get("self")
    return is_users(frame.f_code.co_filename) or is_a(owner, *_PARTS_OF_A_MODEL)


def _names_users_function(error: BaseException, frame: types.FrameType) -> bool:
    """Tell whether the failed call is of a function or a method of the user's in this frame."""
    name = str(error).partition("(")[0].rpartition(".")[2].removeprefix("tf__")
    for held in frame.f_locals.values():
        for function in (held, getattr(type(held), name, None)):
            code = getattr(function, "__code__", None)
            if isinstance(code, types.CodeType) and is_users(code.co_filename):
                return True
    return False


def _innermost_first(error: BaseException) -> list[types.FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]


def _package(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
