"""The small widgets and the lines of HTML that panels are made of."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import ipywidgets as widgets

from workbench.errors import details_of, is_expected, message_for
from workbench.views.pages import render

FIT_WIDTH = {"width": "auto"}
FULL_WIDTH = {"width": "100%"}
_FIT_LABEL = {"description_width": "auto"}


def row(*parts: Any) -> Any:
    return widgets.HBox(parts, layout={"flex_flow": "row wrap", "align_items": "center"})


def html(css_class: str, **layout: str) -> Any:
    return widgets.HTML(layout=layout).add_class(css_class)


def button(label: str, action: Callable[[], None], hint: str, style: str = "") -> Any:
    made = widgets.Button(description=label, tooltip=hint, button_style=style, layout=FIT_WIDTH)
    made.on_click(lambda _: action())
    return made


def checkbox(label: str, value: bool = False) -> Any:
    return widgets.Checkbox(value, description=label, indent=False, layout=FIT_WIDTH)


def dropdown(label: str, **options: Any) -> Any:
    return widgets.Dropdown(description=label, style=_FIT_LABEL, **options)


def field(label: str, value: str = "", hint: str = "", width: int = 190) -> Any:
    return widgets.Text(
        value, description=label, placeholder=hint, style=_FIT_LABEL, layout={"width": f"{width}px"}
    )


def given(text: Any) -> Any:
    """Return what a field holds, or None if it is empty."""
    return text.value.strip() or None


def set_visible(widget: Any, is_visible: object) -> None:
    widget.layout.display = None if is_visible else "none"


def close_widgets(*closed: Any) -> None:
    """Close the widgets and all that they hold. The kernel and the browser keep them until then."""
    for widget in closed:
        if isinstance(widget, widgets.Widget):
            widget.close()
            close_widgets(*getattr(widget, "children", ()))
            close_widgets(getattr(widget, "layout", None), getattr(widget, "style", None))


def note(words: str) -> str:
    return render("line", words, "quiet")


def warning(words: str) -> str:
    return render("line", words, "warning")


def error_html(error: Exception, kind: str = "warning", before: str = "") -> str:
    """Render the error as a sentence. For a bug of ours, the traceback is folded beneath it."""
    shown = render("line", before + message_for(error), kind)
    return shown if is_expected(error) else shown + render("traceback", details_of(error))


@contextlib.contextmanager
def errors_shown_in(widget: Any, before: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - a widget's callback would hide it
        widget.value = error_html(error, before=before)
