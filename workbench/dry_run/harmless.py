"""`Harmless`: what holds from the first shortened training on.

Its model replaces no file, and is sent nowhere.
"""

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.capture.origins import is_users, place
from workbench.compat import file_writers
from workbench.compat.interfaces import ModelLike
from workbench.dry_run.record import Line
from workbench.dry_run.sparing import spare_saved_files
from workbench.sandbox import Stop
from workbench.sandbox.guard import FileGuard
from workbench.sandbox.modes import HOW_TO_ALLOW
from workbench.sandbox.network import NetworkGuard


class Harmless(contextlib.ExitStack):
    def __init__(
        self,
        guard_files: Callable[[], FileGuard | None],
        stop: Stop,
        applies: Callable[[], bool] = lambda: True,
    ) -> None:
        """`guard_files` is called at that training, and gives None where the files are private."""
        super().__init__()
        self.network = self.enter_context(NetworkGuard(stop, applies))
        self._guard_files, self._has_begun = guard_files, False

    def begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        if guard := self._guard_files():
            spare_saved_files(guard)
        self.network.start()

    def short_fit(
        self, real: Any, model: ModelLike, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Get past a `fit` with the fewest steps, for `skip_earlier`."""
        from workbench.dry_run.cuts import Cuts
        from workbench.dry_run.short_fit import ShortFit

        return ShortFit(Cuts()).run(real, model, args, kwargs)


def running_lines(in_main_thread: bool = False) -> tuple[Line, ...]:
    """Return the user's lines that are running, outermost first: in this thread, or else in the main one."""
    own = (
        () if in_main_thread else tuple(line for line in file_writers.stack() if is_users(line[0]))
    )
    frame: types.FrameType | None = sys._current_frames()[threading.main_thread().ident or 0]  # noqa: SLF001
    lines: list[Line] = []
    while frame:
        if is_users(frame.f_code.co_filename):
            lines.insert(0, (frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return own or tuple(lines)


def about_to(action: str) -> str:
    """Return a clause such as "train.py:9 would delete /run/log"."""
    lines = running_lines()
    return f"{place(*lines[-1]) if lines else 'your code'} would {action}"


def refusal_without_view(action: str, why: str) -> str:
    cause = f"There is no private view of your files here ({why})"
    return f"Stopped where {about_to(action)}. {cause}, so nothing was changed. {HOW_TO_ALLOW}"


def refusal_after_skipping(action: str) -> str:
    remedy = "Leave skip_earlier out, or move that line behind the training that you want."
    return (
        f"Stopped where {about_to(action)}, since the skipped training has left the model"
        f" untrained. {remedy}"
    )
