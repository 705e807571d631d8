"""Count how often each `tf.function` is traced."""

import collections
import traceback
import weakref
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from workbench.capture.origins import Site, definition, is_users, line_of
from workbench.capture.watching import made_by, users_stack, watch_layers
from workbench.compat import tensorflow_private
from workbench.compat.libraries import is_a
from workbench.errors import WorkloadError
from workbench.protocol.rules import Evidence
from workbench.results.finding import Finding


class Traced(NamedTuple):
    what: Literal["function", "model", "new model"]
    name: str
    where: tuple[str, int]


@dataclass(frozen=True)
class TraceCounts(Evidence):
    """How often each function or model was traced."""

    folder = "runtime"

    counts: collections.Counter[Traced]


class TraceCounter:
    def __init__(self, notes: list[str]) -> None:
        self._counts: collections.Counter[Traced] = collections.Counter()
        # A weak reference, by the call that makes the model.
        self._latest_model: dict[Site, Any] = {}
        try:
            tensorflow_private.watch_tracing(self._count)
            watch_layers()
        except WorkloadError as error:
            notes.append(f"Retracing is not watched for. {error}")

    def _count(self, function: Any) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        if where := definition(function):
            self._counts[Traced("function", name, where)] += 1
        elif where := line_of(*users_stack()[-1:]):
            self._count_within_keras(name, where)

    def _count_within_keras(self, function_name: str, where: tuple[str, int]) -> None:
        """Blame the model whose `predict` or `fit` made the function, which the user can change."""
        model, name = _called_model()
        if model is None:
            self._counts[Traced("function", function_name, where)] += 1
            return
        site = made_by(model)
        if site is None:
            self._counts[Traced("model", name, where)] += 1
        elif site not in self._latest_model or self._latest_model[site]() is not model:
            self._latest_model[site] = weakref.ref(model)
            self._counts[Traced("new model", name, (site.file, site.line))] += 1

    def findings(self) -> list[Finding]:
        # A copy, since a pipeline's thread may be tracing.
        return [each.finding for each in TraceCounts(self._counts.copy()).hypotheses()]


def _called_model() -> tuple[Any, str]:
    """Return the model whose method the user's innermost code has called, and their name for it."""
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
