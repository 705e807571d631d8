"""The one place where records reach for their views. The imports are late, because pandas and matplotlib are slow."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import os

    from matplotlib.figure import Figure
    from pandas import DataFrame


class Shown:
    """Gives a record its table, its plot and its forms in a notebook and a terminal."""

    def to_frame(self) -> "DataFrame":
        """The numbers as measured: a row for each trial, finding, layer or point."""
        from workbench.views.dispatch import frame_of

        return frame_of(self)

    def plot(self) -> "Figure":
        """The picture that the panel and reports show."""
        from workbench.views.dispatch import figure_of

        return figure_of(self)

    def __str__(self) -> str:
        from workbench.views.text import text

        return text(self)

    def _repr_html_(self) -> str:
        from workbench.views.pages import fragment

        return fragment(self)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))


def write_report(record: Shown, path: "str | os.PathLike[str]") -> Path:
    from workbench.records.files import write_atomically
    from workbench.views.pages import report

    return write_atomically(path, report(record))
