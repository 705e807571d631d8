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

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": str(self)}  # IPython would take a dataclass's repr before an inherited _repr_pretty_


def write_report(record: Shown, path: "str | os.PathLike[str]") -> Path:
    from workbench.results.files import check_writable, write_atomically
    from workbench.views import exports, pages
    from workbench.views.report import report_of

    target, ending = check_writable(path), report_ending(path)
    if ending == ".csv":
        return write_atomically(target, exports.csv(record))
    if ending != ".md":
        return write_atomically(target, pages.report(record))
    folder = target.with_name(f"{target.stem}-images")
    text, images = exports.markdown(report_of(record), folder.name)
    for name, image in images.items():
        folder.mkdir(exist_ok=True)
        (folder / name).write_bytes(image)
    return write_atomically(target, text)


def report_ending(path: "str | os.PathLike[str]") -> str:
    if (ending := Path(path).suffix.lower()) in {".pdf", ".docx", ".xlsx", ".json", ".png"}:
        raise ValueError(f"A report is .html, .md or .csv, and not {ending}. For a PDF, print the HTML from a browser.")
    return ".md" if ending == ".markdown" else ending
