"""A control for each knob, made from its declaration."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ipywidgets as widgets

from workbench.compat.widgets import tooltip
from workbench.config import Config
from workbench.config.knobs import KNOBS, Knob
from workbench.config.values import flag, read_argument
from workbench.errors import details_of, is_expected, message_for
from workbench.questions.compare.curves import is_number
from workbench.session import Session
from workbench.views.pages import render
from workbench.views.wording import capitalized

_MORE = "More knobs"
_OTHER = "other…"  # the entry of a list of numbers that opens a field to type one


class Controls:
    """Each control starts at the user's own value, which stands for `None` in the Config."""

    def __init__(self, session: Session, on_change: Callable[[], None]) -> None:
        self._session, self._on_change = session, on_change
        self.inputs: dict[str, Any] = {}
        # A knob keeps its value until another is entered.
        self._before_typing: dict[str, object] = {}
        self._is_listing = False
        boxes = {knob: self._box(knob) for knob in KNOBS.values()}
        for control in self.inputs.values():
            control.observe(self._on_value, "value")
        self.first_row = _grid([box for knob, box in boxes.items() if knob.prominent])
        self.more = _grid([box for knob, box in boxes.items() if not knob.prominent])
        self.more.layout.display = "none"
        self.toggle = widgets.ToggleButton(
            description=_MORE, icon="caret-down", layout={"width": "auto"}
        )
        widgets.dlink(
            (self.toggle, "value"), (self.more.layout, "display"), lambda on: None if on else "none"
        )

    @property
    def config(self) -> Config:
        return Config(**self._changed())

    def _changed(self) -> dict[str, Any]:
        def initial(name: str) -> object:
            return bool(getattr(self._session.written, name)) if KNOBS[name].read is flag else ""

        values = {
            name: self._before_typing.get(name, control.value)
            for name, control in self.inputs.items()
        }
        return {name: value for name, value in values.items() if value != initial(name)}

    def _on_value(self, change: Any) -> None:
        name = next(name for name, control in self.inputs.items() if control is change.owner)
        if change.new == _OTHER:
            self._before_typing[name] = change.old
        elif self._before_typing.pop(name, change.old) != change.new and not self._is_listing:
            self._count_folded()
            self._on_change()

    def show(self, config: Config) -> None:
        for name in self.inputs:
            self._set(name, getattr(config, name))

    def _set(self, name: str, value: object) -> None:
        control, own = self.inputs[name], getattr(self._session.written, name)
        if KNOBS[name].read is flag:
            control.value = bool(own if value is None else value)
        elif value is None or value == own:
            control.value = ""
        else:
            if value not in (listed := dict(control.options)).values():
                last = [(_OTHER, listed.pop(_OTHER))] if _OTHER in listed else []
                self._is_listing = True  # new options move the choice to the first
                control.options = [*listed.items(), (_shown(name, value), value), *last]
                self._is_listing = False
            control.value = value

    def _field_for_other(self, knob: Knob, control: Any) -> Any:
        text = widgets.Text(
            placeholder="type, then Enter", continuous_update=False, layout={"width": "auto"}
        )
        problem = widgets.HTML()
        box = widgets.VBox([text, problem], layout={"display": "none"}).add_class(
            f"wb-other-{knob.name}"
        )
        widgets.dlink(
            (control, "value"),
            (box.layout, "display"),
            lambda value: None if value == _OTHER else "none",
        )

        def enter(_: object) -> None:
            if not text.value.strip():
                return
            try:
                value = read_argument(knob.label, knob.read, text.value)
            except (ValueError, TypeError) as error:
                problem.value = error_html(error, "reason")
                return
            text.value = problem.value = ""
            self._set(knob.name, value)

        text.observe(enter, "value")
        return box

    def _count_folded(self) -> None:
        """Show how many of the folded knobs are set, since Apply and Restore can set them unseen."""
        count = sum(not KNOBS[name].prominent for name in self._changed())
        self.toggle.description = f"{_MORE} ({count} set)" if count else _MORE

    def _box(self, knob: Knob) -> Any:
        own = getattr(self._session.written, knob.name)
        reason = self._session.unavailable.get(knob.name)
        layout = {"width": "auto", "margin": "0"}
        common = {
            "description": knob.label,
            "disabled": reason is not None,
            "layout": layout,
            **tooltip(knob.help),
        }
        if knob.read is flag:
            control = widgets.Checkbox(bool(own), indent=False, **common)
        else:
            control = widgets.Dropdown(options=self._options(knob, own), **common)
        control.add_class("wb-knob").add_class(f"wb-knob-{knob.name}")
        self.inputs[knob.name] = control
        why = [widgets.HTML(render("line", capitalized(reason), "reason"))] if reason else []
        other = [self._field_for_other(knob, control)] if _takes_numbers(knob) else []
        return widgets.VBox([control, *why, *other], layout={"overflow": "visible"})

    def _options(self, knob: Knob, own: object) -> list[tuple[str, object]]:
        choices: Sequence[object] = (
            self._session.workload.devices if knob.name == "device" else knob.choices
        )
        if knob.name == "strategy":
            choices = [
                each
                for each in choices
                if not self._session.workload.capabilities.refusal(Config(strategy=str(each)))
            ]
        others = [(_shown(knob.name, choice), choice) for choice in choices if choice != own]
        others += [(_OTHER, _OTHER)] if _takes_numbers(knob) else []
        # An empty string, because to a Dropdown None means that nothing is selected.
        return [("not set" if own is None else f"{_shown(knob.name, own)} (yours)", ""), *others]


def _takes_numbers(knob: Knob) -> bool:
    return any(map(is_number, knob.choices))


def _shown(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return off.choice if (off := KNOBS[name].off) and value == off.value else str(value)


def _grid(boxes: list[Any]) -> Any:
    columns = "repeat(auto-fill, minmax(132px, 1fr))"
    return widgets.GridBox(boxes, layout={"grid_template_columns": columns, "grid_gap": "4px 10px"})


def row(parts: list[Any]) -> Any:
    return widgets.HBox(parts, layout={"flex_flow": "row wrap", "align_items": "center"})


def dropdown(label: str, **options: Any) -> Any:
    return widgets.Dropdown(description=label, style={"description_width": "auto"}, **options)


def field(label: str, value: str, hint: str = "", width: int = 190) -> Any:
    style = {"description_width": "auto"}
    return widgets.Text(
        value, description=label, placeholder=hint, style=style, layout={"width": f"{width}px"}
    )


def given(text: Any) -> Any:
    """Return what a field holds, or None if it is empty."""
    return text.value.strip() or None


def close_widgets(closed: Iterable[Any]) -> None:
    """Close them with all that they hold. ipywidgets keeps every widget until then, in the kernel and the browser."""
    for widget in closed:
        held = [
            *getattr(widget, "children", ()),
            getattr(widget, "layout", None),
            getattr(widget, "style", None),
        ]
        widget.close()
        close_widgets(part for part in held if isinstance(part, widgets.Widget))


def button(label: str, action: Callable[[], None], hint: str, style: str = "") -> Any:
    made = widgets.Button(
        description=label, tooltip=hint, button_style=style, layout={"width": "auto"}
    )
    made.on_click(lambda _: action())
    return made


def error_html(error: Exception, kind: str = "warning", before: str = "") -> str:
    """The error as a sentence. For a bug of ours, the traceback is folded beneath it."""
    shown = render("line", before + message_for(error), kind)
    return shown if is_expected(error) else shown + render("traceback", details_of(error))
