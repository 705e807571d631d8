"""Where each question registers its kind, record and view, so that no record imports a view."""

import os
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class RecordView(Protocol):
    """The part of a view that a record calls. `views/view.py` has the rest."""

    @property
    def frame(self) -> Callable[[Any], "DataFrame"]: ...
    @property
    def figure(self) -> Callable[[Any], "Figure"]: ...
    def for_terminal(self, record: Any, /) -> str: ...
    def for_notebook(self, record: Any, /) -> str: ...
    def display(self, record: Any, /) -> None: ...
    def write_report(self, record: Any, path: str | os.PathLike[str], /) -> Path: ...


records: dict[str, type] = {}  # by kind: the classes that a results file can hold
_views: dict[str | type, str] = {}


def register(kind: str, record: type, view: str) -> None:
    """Make a question's result known to results files, reports, the panel and the replay.

    `view` is "module:name". It is imported on first use, because pandas and matplotlib are slow to
    import.
    """
    records[kind] = record
    _views[kind] = view


def register_view(record: type, view: str) -> None:
    """Register the view of a record without a kind of its own, such as a part of a result."""
    _views[record] = view


def find_view(record: object) -> RecordView:
    keys = (getattr(record, "kind", ""), *type(record).__mro__)
    view: RecordView = pkgutil.resolve_name(next(_views[key] for key in keys if key in _views))
    return view
