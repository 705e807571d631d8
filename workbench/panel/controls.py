"""A control for each knob, made from its declaration."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from workbench.compat.widgets import tooltip
from workbench.config import Config
from workbench.config.knobs import KNOBS, Knob
from workbench.config.on_calls import ON_CALLS
from workbench.config.values import flag, read_argument
from workbench.panel.elements import FIT_WIDTH, error_html, set_visible
from workbench.questions.compare.curves import is_number
from workbench.session import Session
from workbench.views.pages import render
from workbench.views.wording import capitalized

# The panel compares bursts, in which a knob on calls does nothing.
_SHOWN = {name: knob for name, knob in KNOBS.items() if name not in ON_CALLS}
_MORE = "More knobs"
_OTHER = "other…"  # the entry of a list of numbers that opens a field to type one
_OWN = ""  # the entry for the user's own value, since to a Dropdown None means no selection


class Controls:
    """Each control starts at the user's own value, which stands for `None` in the Config."""

    def __init__(self, session: Session, on_change: Callable[[], None]) -> None:
        self._session = session
        self._on_change = on_change
        self.inputs: dict[str, Any] = {}
        # A knob keeps its value until another is entered.
        self._before_typing: dict[str, object] = {}
        self._is_listing = False
        self.first_row = _grid()
        self.more = _grid()
        for knob in _SHOWN.values():
            grid = self.first_row if knob.prominent else self.more
            grid.children += (self._box(knob),)
        set_visible(self.more, False)
        self.toggle = widgets.ToggleButton(description=_MORE, icon="caret-down", layout=FIT_WIDTH)
        self.toggle.observe(lambda change: set_visible(self.more, change.new), "value")

    @property
    def config(self) -> Config:
        return Config(**self._changed())

    def show(self, config: Config) -> None:
        for knob in _SHOWN.values():
            self._set(knob, getattr(config, knob.name))

    def _own(self, knob: Knob) -> object:
        return getattr(self._session.written, knob.name)

    def _changed(self) -> dict[str, Any]:
        changed = {}
        for name, knob in _SHOWN.items():
            value = self._before_typing.get(name, self.inputs[name].value)
            initial = bool(self._own(knob)) if knob.read is flag else _OWN
            if value != initial:
                changed[name] = value
        return changed

    def _on_value(self, name: str, old: object, new: object) -> None:
        if new == _OTHER:
            self._before_typing[name] = old
            return
        before = self._before_typing.pop(name, old)
        if new != before and not self._is_listing:
            # Apply and Restore can set the folded knobs unseen.
            folded = sum(not KNOBS[name].prominent for name in self._changed())
            self.toggle.description = f"{_MORE} ({folded} set)" if folded else _MORE
            self._on_change()

    def _set(self, knob: Knob, value: object) -> None:
        control = self.inputs[knob.name]
        own = self._own(knob)
        if value is None:
            value = own
        if knob.read is flag:
            control.value = bool(value)
        elif value == own:
            control.value = _OWN
        else:
            if value not in dict(control.options).values():
                options = [*control.options, (_shown(knob, value), value)]
                self._is_listing = True  # new options move the choice to the first
                control.options = sorted(options, key=lambda option: option[0] == _OTHER)
                self._is_listing = False
            control.value = value

    def _box(self, knob: Knob) -> Any:
        reason = self._session.unavailable.get(knob.name)
        if reason and not self._session.workload.capabilities.has_step:
            reason = "it needs a training step"  # the tabs say why there is none
        common = {
            "description": knob.label,
            "disabled": reason is not None,
            "layout": {"width": "auto", "margin": "0"},
            **tooltip(knob.help),
        }
        if knob.read is flag:
            control = widgets.Checkbox(bool(self._own(knob)), indent=False, **common)
        else:
            control = widgets.Dropdown(options=self._options(knob), **common)
        control.add_class("wb-knob").add_class(f"wb-knob-{knob.name}")
        self.inputs[knob.name] = control
        parts = [control]
        if reason:
            parts.append(widgets.HTML(render("line", capitalized(reason), "reason")))
        if _takes_numbers(knob):
            parts.append(self._field_for_other(knob, control))
        control.observe(lambda change: self._on_value(knob.name, change.old, change.new), "value")
        return widgets.VBox(parts, layout={"overflow": "visible"})

    def _options(self, knob: Knob) -> list[tuple[str, object]]:
        workload = self._session.workload
        own = self._own(knob)
        options: list[tuple[str, object]] = [
            ("not set" if own is None else f"{_shown(knob, own)} (yours)", _OWN)
        ]
        choices = workload.devices if knob.name == "device" else knob.choices
        for choice in choices:
            if knob.name == "strategy" and workload.capabilities.refusal(
                Config(strategy=str(choice))
            ):
                continue
            if choice != own:
                options.append((_shown(knob, choice), choice))
        if _takes_numbers(knob):
            options.append((_OTHER, _OTHER))
        return options

    def _field_for_other(self, knob: Knob, control: Any) -> Any:
        text = widgets.Text(
            placeholder="type, then Enter", continuous_update=False, layout=FIT_WIDTH
        )
        problem = widgets.HTML()
        box = widgets.VBox([text, problem]).add_class(f"wb-other-{knob.name}")
        set_visible(box, False)
        control.observe(lambda change: set_visible(box, change.new == _OTHER), "value")

        def enter(_: object) -> None:
            if not text.value.strip():
                return
            try:
                value = read_argument(knob.label, knob.read, text.value)
            except (ValueError, TypeError) as error:
                problem.value = error_html(error, "reason")
                return
            text.value = problem.value = ""
            self._set(knob, value)

        text.observe(enter, "value")
        return box


def _takes_numbers(knob: Knob) -> bool:
    return any(map(is_number, knob.choices))


def _shown(knob: Knob, value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if knob.off and value == knob.off.value:
        return knob.off.choice
    return str(value)


def _grid() -> Any:
    columns = "repeat(auto-fill, minmax(132px, 1fr))"
    return widgets.GridBox(layout={"grid_template_columns": columns, "grid_gap": "4px 10px"})
