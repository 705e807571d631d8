"""The programs that the user's code starts."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.compat.hooks import Hooks


def before_programs(hooks: Hooks, check: Callable[[list[str]], None]) -> None:
    """Call `check` with the words of each program that is about to start, except a pool's."""

    def starting(command: Any) -> None:
        words = _words(command)
        if not is_of_a_pool(words):
            check(words)

    def spawning(_self: Any, command: str | None, args: Any = (), *_: Any, **__: Any) -> None:
        starting([*shlex.split(command or ""), *args])

    events = ("subprocess.Popen", "os.exec", "os.posix_spawn")
    hooks.listen(dict.fromkeys(events, lambda _program, command, *_: starting(command)))
    hooks.listen({"os.system": starting})
    # A notebook's `!` forks first, and a child cannot end its parent's run.
    hooks.on_import("pexpect", lambda pexpect: hooks.before(pexpect.spawn, "__init__", spawning))


def is_of_a_pool(words: list[str]) -> bool:
    """Tell whether the command starts a process of loky or multiprocessing."""
    is_python = bool(words) and Path(words[0]).name.startswith("python")
    return is_python and any("multiprocessing." in word or "loky." in word for word in words[1:])


def _words(command: Any) -> list[str]:
    """Return the words of a command. A shell's command stays one word."""
    if isinstance(command, str | bytes | os.PathLike):
        return [os.fsdecode(command)]
    words = list(map(os.fsdecode, command))
    is_shell = len(words) == 3 and words[0].endswith("sh") and words[1] == "-c"
    return words[2:] if is_shell else words
