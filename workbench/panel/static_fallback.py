"""A static copy of a panel's results, since widgets are empty in a saved or exported notebook."""

import uuid
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from workbench.compat.widgets import frontend_problem
from workbench.views.pages import render


class StaticFallback:
    def __init__(self) -> None:
        self._key = uuid.uuid4().hex[:8]
        self._handles: list[Any] = []
        self._html = self._text = ""
        self._problem = render("line", problem, "warning") if (problem := frontend_problem()) else ""

    def live(self, parts: list[Any]) -> Any:
        """Wrap `parts` in the live panel's box. While it is on the page, the fallback is hidden."""
        styles = widgets.HTML(render("style") + render("panel_style"), layout={"display": "none"})
        return _Box([styles, *parts]).add_class("wb-panel").add_class(f"wb-live-{self._key}")

    def update(self, html: str, text: str) -> None:
        self._html, self._text = self._problem + html, text
        for handle in self._handles:
            handle.update(self._bundle(), raw=True)

    def show(self) -> None:
        if handle := display(self._bundle(), raw=True, display_id=True):
            self._handles = [*self._handles[-4:], handle]

    def _bundle(self) -> dict[str, str]:
        return {"text/html": render("fallback", self._key, self._html, self._text), "text/plain": self._text}


class _Box(widgets.VBox):  # type: ignore[misc]
    def __repr__(self) -> str:
        return ""  # what a saved notebook shows in the widget's place; the fallback follows it
