"""`Hooks`: patches of libraries and listeners to audit events, which can all be taken off again."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import wrapt

Handlers = Mapping[str, Callable[..., None]]
_listening: list[Handlers] = []


def defining_class(cls: type, method: str) -> Any:
    return next(base for base in cls.__mro__ if method in vars(base))


class Hooks(contextlib.ExitStack):
    def around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a function or a method by `wrapper`, which gets the real one before the rest."""
        real = getattr(owner, name)

        @functools.wraps(real, updated=() if isinstance(real, type) else functools.WRAPPER_UPDATES)
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(real, *args, **kwargs)

        vars(call)["autograph_info__"] = None  # AutoGraph leaves it alone
        self.enter_context(mock.patch.object(owner, name, call))

    def around_method(self, cls: type, name: str, wrapper: Callable[..., Any]) -> None:
        self.around(defining_class(cls, name), name, wrapper)

    def before_method(self, cls: type, name: str, check: Callable[..., None]) -> None:
        self.before(defining_class(cls, name), name, check)

    def before(self, owner: Any, name: str, check: Callable[..., None]) -> None:
        """Call `check` with the arguments of each call, ahead of that call."""

        def checked(real: Any, /, *args: Any, **kwargs: Any) -> Any:
            check(*args, **kwargs)
            return real(*args, **kwargs)

        self.around(owner, name, checked)

    def on_import(self, module: str, hook: Callable[[Any], None]) -> None:
        """Call `hook` with the module once it is imported, unless these hooks are off by then."""
        waiting = [hook]
        self.callback(waiting.clear)
        wrapt.register_post_import_hook(
            lambda imported: [each(imported) for each in waiting], module
        )

    def listen(self, handlers: Handlers) -> None:
        """Call each handler with the arguments of the audit event that it is listed under."""
        _install_audit_hook()
        _listening.append(handlers)
        self.callback(_listening.remove, handlers)


@functools.cache
def _install_audit_hook() -> None:
    """Install one hook for all listeners, since Python has no way to remove one."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        for handlers in _listening:
            if event in handlers:
                handlers[event](*arguments)

    sys.addaudithook(hook)
