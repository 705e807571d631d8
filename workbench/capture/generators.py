"""A generator object cannot be copied, but the call that made it can be made again."""

import copy
import inspect
import types
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from workbench.errors import WorkloadError


@dataclass(frozen=True)
class GeneratorCall:
    function: Callable[..., Generator[Any, None, None]]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def start(self) -> Generator[Any, None, None]:
        # A generator expression's argument is an iterator, which a run would use up.
        args = copy.deepcopy(self.args) if self.function.__name__ == "<genexpr>" else self.args
        return self.function(*args, **self.kwargs)


def call_behind(generator: "types.GeneratorType[Any, Any, Any]") -> GeneratorCall:
    """Recover the function and its arguments from the generator's frame, without advancing it."""
    code = generator.gi_code
    frame = generator.gi_frame
    if frame is None:
        raise WorkloadError(
            f"The generator `{code.co_name}` is used up. Call it again, and pass the new generator."
        )
    signature = inspect.getargs(code)
    values = dict(frame.f_locals)
    try:
        closure = tuple(types.CellType(values[name]) for name in code.co_freevars)
        args = [values[name] for name in signature.args[: code.co_argcount]]
        kwargs = {name: values[name] for name in signature.args[code.co_argcount :]}
        if signature.varargs:
            args += values[signature.varargs]
        if signature.varkw:
            kwargs |= values[signature.varkw]
    except KeyError as lost:
        raise WorkloadError(
            f"The generator `{code.co_name}` has started and no longer holds {lost}. Pass a new"
            " generator."
        ) from None
    function = types.FunctionType(code, frame.f_globals, code.co_name, closure=closure)
    # Cloudpickle cannot import this name, so it copies the function.
    function.__qualname__ += ".<again>"
    return GeneratorCall(function, tuple(args), kwargs)
