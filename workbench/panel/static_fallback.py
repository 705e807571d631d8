"""A static copy of a panel's results, since widgets are empty in a saved or exported notebook."""

import uuid
from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from workbench.compat.widgets import frontend_problem
from workbench.panel.elements import html, warning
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
        """Reserve places for so many `plots`, since a cell that has run gets no more outputs."""
        self._key = uuid.uuid4().hex[:8]
        self._plots = plots
        self._revision = 0
        # For each time that it was shown, a handle for each output.
        self._shown: list[list[Any]] = []
        self._bundles: list[outputs.Bundle] = []
        problem = frontend_problem()
        self._problem = warning(problem) if problem else ""
        self._unsaved = html("wb-unsaved")

    def live(self, *parts: Any) -> Any:
        """Wrap `parts` in the live panel's box. While it is on the page, the fallback is hidden."""
        css = render("style") + render("panel_style", self._key)
        styles = widgets.HTML(css, layout={"display": "none"})
        orphaned = widgets.HTML(warning(_ORPHANED)).add_class("wb-orphaned")
        box = _Box([styles, orphaned, self._unsaved, *parts])
        return box.add_class("wb-panel").add_class(f"wb-live-{self._key}")

    def update(self, blocks: Sequence[Rendered | str], text: str, remedy: str) -> None:
        """Update the copy. `remedy` says what to do on a page that the update does not reach."""
        old = self._bundles
        self._bundles = outputs.bundles(
            [self._problem, *blocks], text, f"wb-copy-{self._key}", self._plots
        )
        if self._bundles != old:
            self._revision += 1
            for handles in self._shown:
                for place, bundle in enumerate(self._with_revision()):
                    if place == 0 or bundle != old[place]:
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
