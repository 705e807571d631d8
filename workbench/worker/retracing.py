"""Count how often each `tf.function` is traced."""

import collections
from typing import Any

from workbench.capture.origins import definition, line_of, place, position
from workbench.capture.watching import users_stack
from workbench.compat import tensorflow_private
from workbench.errors import WorkloadError
from workbench.results.finding import Finding

_TOO_OFTEN = 8  # a short last batch or a few buckets take fewer


class TraceCounter:
    def __init__(self, notes: list[str]) -> None:
        self._counts: collections.Counter[tuple[str, str, int]] = collections.Counter()
        try:
            tensorflow_private.watch_tracing(self._count)
        except WorkloadError as error:
            notes.append(f"Retracing is not watched for. {error}")

    def _count(self, function: Any) -> None:
        if where := definition(function) or line_of(*users_stack()[-1:]):
            self._counts[getattr(function, "__name__", type(function).__name__), *where] += 1

    def findings(self) -> list[Finding]:
        counts = self._counts.copy().most_common()
        return [_finding(name, (file, line), count) for (name, file, line), count in counts if count >= _TOO_OFTEN]


def _finding(name: str, where: tuple[str, int], count: int) -> Finding:
    message = (
        f"The tf.function `{name}` ({place(*where)}) was traced {count} times, which costs time "
        "and memory each time. Make it once, outside any loop, and pass it tensors, not Python values."
    )
    change = f"@tf.function(reduce_retracing=True)  # once; then call {name}(tf.constant(value))"
    return Finding(kind="retracing", severity="warning", name=name, message=message, change=change, **position(where))
