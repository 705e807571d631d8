"""Results as a cell's outputs.

A plot is an output of its own, since a sanitizing export drops images within HTML.
"""

import base64
from collections.abc import Sequence
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display

from workbench.views import pages
from workbench.views.images import stacked
from workbench.views.report import Rendered

Bundle = dict[str, str]


def bundles(
    blocks: Sequence[Rendered | str], text: str, mark: str = "", plots: int | None = None
) -> list[Bundle]:
    """HTML and plots in turn, with HTML at both ends. A block that is a string is HTML already.

    Each HTML output has the class `mark`. With `plots`, there are places for exactly so many: spare
    ones are empty, and the last takes all that are left over.
    """
    html, images = [pages.render("style")], list[list[bytes]]()
    said: list[str] = []
    for block in blocks:
        if isinstance(block, str):
            html[-1] += block
            continue
        html[-1] += pages.render("above_plot", block)
        if block.image and len(images) == plots:
            images[-1].append(block.image)
        elif block.image:
            images.append([block.image])
            html.append("")
        html[-1] += pages.render("below_plot", block.without(said))
        said += block.warnings
    found: list[Bundle] = []
    for place, words in enumerate(html):
        found.append(
            {
                "text/html": pages.render("output", words, mark, place < len(images)),
                "text/plain": "",
            }
        )
        found += [
            {"image/png": _encoded(each), "text/plain": ""} for each in images[place : place + 1]
        ]
    found[0]["text/plain"] = text
    empty = {"text/html": pages.render("output", "", f"{mark} wb-empty", False), "text/plain": ""}
    return found + [empty] * (2 * ((plots or len(images)) - len(images)))


def _encoded(images: list[bytes]) -> str:
    return base64.b64encode(stacked(images) if images[1:] else images[0]).decode()


def has_pages() -> bool:
    """Whether IPython shows HTML here. In a terminal it does not."""
    shell: Any = get_ipython()
    return bool(shell) and "text/html" in shell.display_formatter.active_types


def show_plot(image: bytes, text: str) -> None:
    if has_pages():
        mark = pages.render("output", pages.render("style"), "", True)
        display({"text/html": mark, "text/plain": ""}, raw=True)
    display({"image/png": _encoded([image]), "text/plain": text}, raw=True)


def show(parts: Sequence[Rendered], text: str) -> None:
    for bundle in bundles(parts, text) if has_pages() else [{"text/plain": text}]:
        display(bundle, raw=True)
