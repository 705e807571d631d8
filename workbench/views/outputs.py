"""Results as a cell's outputs.

A plot is an output of its own, since a sanitizing export drops images within HTML.
"""

import base64
from collections.abc import Sequence
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display

from workbench.views.images import stacked
from workbench.views.pages import render
from workbench.views.report import Rendered

Bundle = dict[str, str]


def bundles(
    blocks: Sequence[Rendered | str], text: str, mark: str = "", plots: int | None = None
) -> list[Bundle]:
    """Return HTML and plots in turn, with HTML at both ends. A string in `blocks` is HTML already.

    Each HTML output has the class `mark`. With `plots`, there are places for exactly so many: spare
    ones are empty, and the last takes all that are left over.
    """
    html = [render("style")]
    images: list[list[bytes]] = []
    said: list[str] = []
    for block in blocks:
        if isinstance(block, str):
            html[-1] += block
            continue
        html[-1] += render("above_plot", block)
        if block.image:
            if len(images) != plots:
                images.append([])
                html.append("")
            images[-1].append(block.image)
        html[-1] += render("below_plot", block.without(said))
        said += block.warnings
    found = []
    for above, image in zip(html, images, strict=False):
        found += [_html(above, mark, is_above_plot=True), _png(stacked(image))]
    found.append(_html(html[-1], mark))
    found[0]["text/plain"] = text
    if plots:
        found += [_html("", f"{mark} wb-empty")] * 2 * (plots - len(images))
    return found


def _html(html: str, mark: str, is_above_plot: bool = False) -> Bundle:
    return {"text/html": render("output", html, mark, is_above_plot), "text/plain": ""}


def _png(image: bytes, text: str = "") -> Bundle:
    return {"image/png": base64.b64encode(image).decode(), "text/plain": text}


def has_pages() -> bool:
    """Return whether IPython shows HTML here. In a terminal it does not."""
    shell: Any = get_ipython()
    return bool(shell) and "text/html" in shell.display_formatter.active_types


def show_plot(image: bytes, text: str) -> None:
    if has_pages():
        display(_html(render("style"), "", is_above_plot=True), raw=True)
    display(_png(image, text), raw=True)


def show(parts: Sequence[Rendered], text: str) -> None:
    for bundle in bundles(parts, text) if has_pages() else [{"text/plain": text}]:
        display(bundle, raw=True)
