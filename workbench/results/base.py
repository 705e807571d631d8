"""The base classes of all records."""

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from workbench.results.context import Machine, Snapshot
from workbench.results.registry import find_view

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

# For a field that lasts only as long as this process. A results file neither holds it nor may hold it.
UNSAVED = {"saved": False}


def saved_fields(record: Any) -> list[str]:
    return [each.name for each in dataclasses.fields(record) if each.metadata.get("saved", True)]


class Displayable:
    """Gives a record its table, its plot and its forms in a notebook and a terminal."""

    def to_frame(self) -> "DataFrame":
        """The numbers as measured."""
        return find_view(self).frame(self)

    def plot(self) -> "Figure":
        """The picture that the panel and reports show."""
        return find_view(self).figure(self)

    def __str__(self) -> str:
        return find_view(self).for_terminal(self)

    def _repr_html_(self) -> str:
        return find_view(self).for_notebook(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": str(self)}  # IPython would take a dataclass's repr before an inherited _repr_pretty_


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


@dataclass(frozen=True, kw_only=True)
class MayFail:
    """For a record with a `status`. A log can hold the user's data, so it is never saved."""

    details: str = field(default="", repr=False, compare=False, metadata=UNSAVED)  # the worker's traceback and log
    is_internal_error: bool = field(default=False, repr=False, compare=False, metadata=UNSAVED)  # a bug of ours
