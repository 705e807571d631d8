"""`LoopStep`: what a loop does for one batch."""

import ast
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from workbench.capture.loops.batches import Batches
from workbench.capture.loops.syntax import function_def
from workbench.compat.interfaces import LayerLike, Method
from workbench.compat.tensorflow_private import Function
from workbench.errors import BadTypeError

# A loop's body as a function. It gets the cores to call, a batch, and the batch's index.
Body = Callable[[Sequence[Method], Any, int], Any]
LOSS_NAME = re.compile(r"loss|cost|elbo|objective", re.IGNORECASE)


@dataclass(frozen=True)
class Core:
    """A function that updates variables, and that a knob may make a graph of."""

    function: Method
    name: str
    is_eager: bool
    results: tuple[str, ...] = ()  # the names of what it returns, where the code gives any
    has_plain_arguments: bool = False  # each has an expression of its own in the source


@dataclass(frozen=True)
class Groups:
    """The body in two parts, so that a group of steps can run in one call."""

    step: Body  # returns the core's result
    rest: Body  # gets that result in the place of the batch


@dataclass(frozen=True)
class LoopStep:
    cores: tuple[Core, ...]
    body: Body
    groups: Groups | str  # or why the steps cannot run in groups
    uses: dict[str, Any]  # the objects that the body names
    attributes: frozenset[str] = frozenset()  # the attributes that it names
    begin_epoch: Callable[[int], None] | None = None
    # The variables and attributes that the loops set; None if they are not known.
    rebound: frozenset[str] | None = None
    has_python: bool = False  # the body does more than call the cores
    waits_at: tuple[str, int] | None = None  # where the body reads a tensor's value in each step
    # Keras's layers, each by an expression that is valid at the loop.
    reachable: dict[str, LayerLike] = field(default_factory=dict)


def around_function(
    function: Any, data: Any, is_eager: bool, reachable: dict[str, LayerLike]
) -> LoopStep:
    """Return the step of a loop that does nothing but call `function` with each batch."""
    body = _call_with_parts if _wants_parts(function, data) else _call_with_batch
    core = Core(function, name_of(function), is_eager, returned_names(function))
    groups: Groups | str = Groups(body, _do_nothing)
    if isinstance(data, Batches):
        groups = "only a tf.data.Dataset can be read from within a graph"
    return LoopStep((core,), body, groups, {core.name: function}, reachable=reachable)


def _call_with_parts(cores: Sequence[Method], batch: Any, _: int) -> Any:
    return cores[0](*batch)


def _call_with_batch(cores: Sequence[Method], batch: Any, _: int) -> Any:
    return cores[0](batch)


def _do_nothing(*_: Any) -> None:
    """Stand in for the rest of a loop that we have not seen."""


def takes_parts(step: LoopStep) -> bool:
    """Return whether the loop calls `step(*batch)`, as opposed to `step(batch)`."""
    return step.body is _call_with_parts


def _wants_parts(function: Any, data: Any) -> bool:
    """Return whether the function has a parameter for each part of a batch.

    Raises `BadTypeError` if it can take neither the parts nor the whole.
    """
    plain = function.python_function if isinstance(function, Function) else function
    signature = inspect.signature(plain)
    kinds = [
        parameter.kind
        for parameter in signature.parameters.values()
        if parameter.kind <= parameter.VAR_POSITIONAL
        and (parameter.default is parameter.empty or parameter.default is None)
    ]
    wants_parts = len(kinds) > 1 or inspect.Parameter.VAR_POSITIONAL in kinds
    if wants_parts and isinstance(data, Batches):  # their parts are not known yet
        return True
    spec = getattr(data, "element_spec", None)
    wants_parts &= isinstance(spec, tuple)
    arguments: Any = spec if wants_parts else [spec]
    try:
        signature.bind(*arguments)
    except TypeError:
        parts = f"{len(spec)} parts" if isinstance(spec, tuple) else "one part"
        raise BadTypeError(
            f"`{name_of(function)}{signature}` cannot be called with a batch of {parts}. Bind its"
            " other arguments, as in functools.partial(step, model=model), or with a lambda."
        ) from None
    return wants_parts


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # within a partial
    name = getattr(function, "__name__", type(function).__name__)
    return "step" if name == "<lambda>" else str(name)


def returned_names(function: Any) -> tuple[str, ...]:
    """Return a name for each value in the `return` that ends the function."""
    node = function_def(function)
    if node and isinstance(node.body[-1], ast.Return) and node.body[-1].value:
        return result_names(node.body[-1].value)
    return ()


def result_names(node: ast.expr) -> tuple[str, ...]:
    """Return a name for each item of a tuple, or for a single value.

    That is the item's code, or a word in it that names a loss or an accuracy.
    """
    items = node.elts if isinstance(node, ast.Tuple | ast.List) else [node]
    names = []
    for code in map(ast.unparse, items):
        words = re.findall(r"[A-Za-z_]\w*", code)
        telling = (word for word in words if LOSS_NAME.search(word) or "acc" in word)
        names.append(next(telling, code))
    return tuple(names)
