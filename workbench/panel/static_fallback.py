"""A static copy of a panel's results, since widgets are empty in a saved or exported notebook."""

import uuid
from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from workbench.compat.widgets import frontend_problem
from workbench.views import outputs
from workbench.views.pages import render
from workbench.views.report import Rendered

_ORPHANED = (
    "The kernel has stopped or restarted, and whatever this panel was running has ended. Run the"
    " cell again."
)
_UNSAVED = (
    "This page was reloaded, so saving the notebook no longer keeps what is new in this panel."
)


class StaticFallback:
    def __init__(self, plots: int) -> None:
        """A cell cannot get more outputs once it has run, so places for so many `plots` are made at once."""
        self._key, self._plots, self._revision = uuid.uuid4().hex[:8], plots, 0
        # For each time that it was shown, a handle for each output.
        self._shown: list[list[Any]] = []
        self._bundles: list[outputs.Bundle] = []
        self._problem = (
            render("line", problem, "warning") if (problem := frontend_problem()) else ""
        )
        self._unsaved = widgets.HTML().add_class("wb-unsaved")

    def live(self, parts: list[Any]) -> Any:
        """Wrap `parts` in the live panel's box. While it is on the page, the fallback is hidden."""
        styles = widgets.HTML(
            render("style") + render("panel_style", self._key), layout={"display": "none"}
        )
        orphaned = widgets.HTML(render("line", _ORPHANED, "warning")).add_class("wb-orphaned")
        return (
            _Box([styles, orphaned, self._unsaved, *parts])
            .add_class("wb-panel")
            .add_class(f"wb-live-{self._key}")
        )

    def update(self, blocks: Sequence[Rendered | str], text: str, remedy: str) -> None:
        """`remedy` is what to do on a page that the update does not reach."""
        old = self._bundles
        self._bundles = new = outputs.bundles(
            [self._problem, *blocks], text, f"wb-copy-{self._key}", self._plots
        )
        if new != old:
            self._revision += 1
            marked = self._with_revision()
            for handles in self._shown:
                for place, bundle in enumerate(marked):
                    if not place or bundle != old[place]:
                        handles[place].update(bundle, raw=True)
        self._unsaved.value = render("unsaved", self._key, self._revision, f"{_UNSAVED} {remedy}")

    def show(self) -> None:
        if not outputs.has_pages():
            display({"text/plain": self._bundles[0]["text/plain"]}, raw=True)
            return
        handles = [display(bundle, raw=True, display_id=True) for bundle in self._with_revision()]
        self._shown = [*self._shown[-4:], handles]

    def _with_revision(self) -> list[outputs.Bundle]:
        first, *others = self._bundles
        mark = render("output", "", f"wb-copy-{self._key} wb-revision-{self._revision}", False)
        return [first | {"text/html": first["text/html"] + mark}, *others]


class _Box(widgets.VBox):  # type: ignore[misc]
    def __repr__(self) -> str:
        return ""  # what a saved notebook shows in the widget's place; the fallback follows it
