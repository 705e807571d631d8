"""Count how often each `tf.function` is traced."""

import collections
import traceback
import weakref
from typing import Any, Literal, NamedTuple

from workbench.capture.origins import Site, definition, is_users, line_of, place, position
from workbench.capture.watching import made_by, users_stack, watch_layers
from workbench.compat import tensorflow_private
from workbench.compat.libraries import is_a
from workbench.errors import WorkloadError
from workbench.results.finding import Finding

_TOO_OFTEN = 8  # a short last batch or a few buckets take fewer


class _Traced(NamedTuple):
    what: Literal["function", "model", "new model"]
    name: str
    where: tuple[str, int]


class TraceCounter:
    def __init__(self, notes: list[str]) -> None:
        self._counts: collections.Counter[_Traced] = collections.Counter()
        # A weak reference, by the call that makes the model.
        self._latest_model: dict[Site, Any] = {}
        try:
            tensorflow_private.watch_tracing(self._count)
            watch_layers()
        except WorkloadError as error:
            notes.append(f"Retracing is not watched for. {error}")

    def _count(self, function: Any) -> None:
        if where := definition(function):
            self._counts[
                _Traced("function", getattr(function, "__name__", type(function).__name__), where)
            ] += 1
        elif where := line_of(*users_stack()[-1:]):
            self._count_within_keras(function, where)

    def _count_within_keras(self, function: Any, where: tuple[str, int]) -> None:
        """The user has no say in Keras's functions, but in the model whose `predict` or `fit` makes them."""
        model, name = _called_model()
        if model is None:
            self._counts[
                _Traced("function", getattr(function, "__name__", type(function).__name__), where)
            ] += 1
        elif (site := made_by(model)) is None:
            self._counts[_Traced("model", name, where)] += 1
        elif self._latest_model.get(site, lambda: None)() is not model:
            self._latest_model[site] = weakref.ref(model)
            self._counts[_Traced("new model", name, (site.file, site.line))] += 1

    def findings(self) -> list[Finding]:
        counts = self._counts.copy().most_common()
        return [_finding(traced, count) for traced, count in counts if count >= _TOO_OFTEN]


def _called_model() -> tuple[Any, str]:
    """The model whose method the user's innermost code has called, and their name for it."""
    model = None
    for frame, _ in traceback.walk_stack(None):
        if is_users(frame.f_code.co_filename):
            names = (
                name for name, value in (frame.f_globals | frame.f_locals).items() if value is model
            )
            return model, next(names, "model")
        if is_a(owner := frame.f_locals.get("self"), "Model"):
            model = owner
    return None, ""


def _finding(traced: _Traced, count: int) -> Finding:
    what, name, where = traced
    often = f"traced {count} times, which costs time and memory each time"
    if what == "new model":
        message = (
            f"The model `{name}` ({place(*where)}) was built and {often}. Build it once, outside"
            " the loop."
        )
        change = (
            f"# Build `{name}` once: in a callback, in on_train_begin. It shares the weights as"
            " they change."
        )
    elif what == "model":
        remedy, change = "Compile it once, and give it inputs of one shape.", ""
        message = f"For the call at {place(*where)}, the model `{name}` was {often}. {remedy}"
    else:
        remedy = "Make it once, outside any loop, and pass it tensors, not Python values."
        message = f"The tf.function `{name}` ({place(*where)}) was {often}. {remedy}"
        change = (
            f"@tf.function(reduce_retracing=True)  # once; then call {name}(tf.constant(value))"
        )
    return Finding(
        kind="retracing",
        severity="warning",
        name=name,
        message=message,
        change=change,
        **position(where),
    )
