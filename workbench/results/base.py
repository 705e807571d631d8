"""The base classes of all records."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from workbench.results.context import Machine, Snapshot
from workbench.results.registry import find_view

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

# Marks a field that lasts only as long as this process. `save` leaves it out, and `load` refuses a
# file that sets it.
UNSAVED = {"saved": False}
OTHER_WEIGHTS = "other weights"  # the mismatch of a result whose weights the model no longer has


def saved_fields(record: Any) -> list[str]:
    return [each.name for each in dataclasses.fields(record) if each.metadata.get("saved", True)]


class Displayable:
    """Gives a record its table and its plot, and shows it in a notebook and a terminal."""

    def to_frame(self) -> "DataFrame":
        """Give the numbers as a table, as measured and without rounding.

        Returns:
            A `pandas.DataFrame`. Its columns depend on the kind of result.

        Example:
            ```python
            bench.results[0].to_frame()
            ```
        """
        return find_view(self).frame(self)

    def plot(self) -> "Figure":
        """Draw the plot that the panel and reports show.

        Returns:
            A matplotlib `Figure`, which shows as a cell's last line.

        Example:
            ```python
            bench.results[0].plot().savefig("speed.png")
            ```
        """
        return find_view(self).figure(self)

    def __str__(self) -> str:
        return find_view(self).for_terminal(self)

    def _ipython_display_(self) -> None:
        find_view(self).display(self)

    def _repr_html_(self) -> str:
        return find_view(self).for_notebook(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        # IPython would take a dataclass's repr before an inherited _repr_pretty_.
        return {"text/plain": str(self)}


class Result(Displayable):
    """What one call of a question returns, and one entry of a results file."""

    if TYPE_CHECKING:  # each subclass declares these as fields, in the order of its file format

        @property
        def kind(self) -> str: ...
        @property
        def snapshot(self) -> Snapshot: ...
        @property
        def machine(self) -> Machine: ...
        @property
        def started(self) -> str: ...
        @property
        def warnings(self) -> list[str]: ...


def mismatch(result: Result, snapshot: Snapshot, machine: Machine) -> str:
    """Say how the result's model, data or machine differs from these, or return "".

    The words complete "measured on", as "another model or data" does.
    """
    own = result.snapshot
    if own.id == snapshot.id:
        return ""
    if not own.fingerprint:
        return "another snapshot"
    if own.fingerprint != snapshot.fingerprint:
        return "another model or data"
    # A cloud machine's memory varies.
    same = dataclasses.replace(result.machine, memory=machine.memory) == machine
    return "" if same else "another machine or other versions"


def weights_of(result: Result) -> str | None:
    """Return the name of the weights that the result is about, or None if it holds for any."""
    if not getattr(result, "_depends_on_weights", False):
        return None
    return str(getattr(result, "trained_weights", result.snapshot.weights))


def is_of_earlier_weights(result: Result, every: Sequence[Result]) -> bool:
    """Return whether the result depends on weights that a later one in `every` has trained.

    This is all that a file tells.
    """
    is_trained_since = False
    for each in reversed(every):
        if each is result:
            return is_trained_since and weights_of(result) is not None
        if getattr(each, "_has_trained", False) and each.snapshot.name == result.snapshot.name:
            is_trained_since = True
    return False


@dataclass(frozen=True, kw_only=True)
class MayFail:
    """The failure fields of a record with a `status`.

    A log can hold the user's data, so it is never saved.
    """

    # The worker's traceback and log.
    details: str = field(default="", repr=False, compare=False, metadata=UNSAVED)
    # The failure is a bug of ours.
    is_internal_error: bool = field(default=False, repr=False, compare=False, metadata=UNSAVED)
