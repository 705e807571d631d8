"""Where the main thread is, as seen from another thread.

Profilers that hook each call slow Python down by more than a timeline may be off, as
docs/architecture.md explains.
"""

import sys
import threading
import types
from typing import NamedTuple

from workbench.capture.origins import Line, is_users

_OF_TENSORFLOW = frozenset({"tensorflow", "keras", "tf_keras"})
_OURS = __name__.partition(".")[0]


class Sample(NamedTuple):
    line: Line  # the innermost of the user's
    # The library function that it runs, as in "numpy.append". Native functions leave no frame.
    called: str
    calls_a_model: bool  # or a `tf.function`

    @property
    def is_import(self) -> bool:
        return self.called.startswith(("importlib.", "_frozen_importlib"))

    @property
    def is_in_tensorflow(self) -> bool:
        return is_of_tensorflow(self.called)


def is_of_tensorflow(function: str) -> bool:
    return function.partition(".")[0] in _OF_TENSORFLOW


def sample_main_thread() -> Sample | None:
    """Return None if no line of the user's is running."""
    frame: types.FrameType | None
    frame = sys._current_frames()[threading.main_thread().ident or 0]  # noqa: SLF001
    in_libraries = []  # innermost first
    while frame and not is_users(frame.f_code.co_filename):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        # Keras and TensorFlow wrap their public functions in `error_handler`.
        if package != _OURS and frame.f_code.co_name != "error_handler":
            in_libraries.append(f"{package}.{frame.f_code.co_qualname}")
        frame = frame.f_back
    if frame is None:
        return None
    called = in_libraries[-1] if in_libraries else ""
    calls_a_model = is_of_tensorflow(called) and called.endswith(".__call__")
    line = frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno
    return Sample(line, called, calls_a_model)
