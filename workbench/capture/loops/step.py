"""`LoopStep`: what a loop does for one batch."""

import ast
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from workbench.capture.loops.batches import Batches
from workbench.capture.loops.syntax import function_def
from workbench.compat.tensorflow_private import Function
from workbench.errors import BadTypeError

Cores = Sequence[Callable[..., Any]]
# Gets a batch and its index, and calls the cores that it is given.
Body = Callable[[Cores, Any, int], Any]
LOSS_NAME = re.compile(r"loss|cost|elbo|objective", re.IGNORECASE)


@dataclass(frozen=True)
class Core:
    """A function that updates variables, and that a knob may make a graph of."""

    function: Callable[..., Any]
    name: str
    is_eager: bool
    results: tuple[str, ...] = ()  # the names of what it returns, where the code gives any
    has_plain_arguments: bool = False  # each has an expression of its own in the source


@dataclass(frozen=True)
class Groups:
    """The body in two parts, so that several steps can run in one call."""

    step: Body  # returns the core's result
    rest: Body  # gets that result in the place of the batch


@dataclass(frozen=True)
class LoopStep:
    cores: tuple[Core, ...]
    body: Body
    groups: Groups | str  # or why there are none
    uses: dict[str, Any]  # the objects that the body names
    attributes: frozenset[str] = frozenset()  # those that it names
    begin_epoch: Callable[[int], None] | None = None
    # The variables and attributes that the loops set; None if they are not known.
    rebound: frozenset[str] | None = None
    has_python: bool = False  # besides the calls of the cores
    waits_at: tuple[str, int] | None = None  # where the body reads a tensor's value in each step
    reachable: dict[str, Any] = field(
        default_factory=dict
    )  # Keras's layers, by an expression that is valid at the loop


def _with_parts(cores: Cores, batch: Any, _: int) -> Any:
    return cores[0](*batch)


def _with_whole(cores: Cores, batch: Any, _: int) -> Any:
    return cores[0](batch)


def _nothing(*_: Any) -> None:
    """The rest of a loop that we have not seen."""


def takes_parts(step: LoopStep) -> bool:
    return step.body is _with_parts


def of_function(function: Any, data: Any, is_eager: bool, reachable: dict[str, Any]) -> LoopStep:
    body = _with_parts if _takes_parts(function, data) else _with_whole
    core = Core(function, name_of(function), is_eager, returned_names(function))
    groups = NO_DATASET if isinstance(data, Batches) else Groups(body, _nothing)
    return LoopStep((core,), body, groups, {core.name: function}, reachable=reachable)


NO_DATASET = "only a tf.data.Dataset can be read from within a graph"


def name_of(function: Any) -> str:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return "step" if name == "<lambda>" else str(name)


def _takes_parts(function: Any, data: Any) -> bool:
    signature = inspect.signature(
        function.python_function if isinstance(function, Function) else function
    )
    positional = [
        each for each in signature.parameters.values() if each.kind <= each.VAR_POSITIONAL
    ]
    for_parts = [each for each in positional if each.default is each.empty or each.default is None]
    spec = data.element_spec if isinstance(data, tf.data.Dataset) else None
    takes_parts = len(for_parts) > 1 or any(each.kind is each.VAR_POSITIONAL for each in for_parts)
    takes_parts &= spec is None or isinstance(spec, tuple)
    try:
        if spec is not None or not takes_parts:
            signature.bind(*(spec if takes_parts and spec else [spec]))
    except TypeError:
        parts = f"{len(spec)} parts" if isinstance(spec, tuple) else "one part"
        raise BadTypeError(
            f"`{name_of(function)}{signature}` cannot be called with a batch of {parts}. Bind its"
            " other arguments, as in functools.partial(step, model=model), or with a lambda."
        ) from None
    return takes_parts


def returned_names(function: Any) -> tuple[str, ...]:
    node = function_def(function)
    last = node.body[-1] if node else None
    return names_in(last.value) if isinstance(last, ast.Return) and last.value else ()


def names_in(node: ast.expr) -> tuple[str, ...]:
    """A name for each item of a tuple, or for a single value."""

    def name(item: ast.expr) -> str:
        words = re.findall(r"[A-Za-z_]\w*", ast.unparse(item))
        return str(
            next(
                (word for word in words if LOSS_NAME.search(word) or "acc" in word),
                ast.unparse(item),
            )
        )

    return tuple(map(name, node.elts if isinstance(node, ast.Tuple | ast.List) else [node]))
