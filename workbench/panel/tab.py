"""One tab: its options, its latest answer, and what can be done with that."""

import contextlib
import io
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.config import Config
from workbench.measure.options import Task
from workbench.panel.controls import button, error_html, row
from workbench.questions.capacity.record import Capacity
from workbench.questions.check.record import Check
from workbench.questions.check.run import check_task
from workbench.questions.compress.record import Compression
from workbench.questions.diagnose.record import Diagnosis
from workbench.questions.placement.record import Placement
from workbench.questions.profile.record import Profile
from workbench.questions.tune.record import Tuning
from workbench.results.answer import Answer
from workbench.results.files import unused_name
from workbench.session import Session
from workbench.views import pages, wording
from workbench.views.view import results_in, view_of


@dataclass(frozen=True)
class PanelHooks:
    """What a tab needs of the panel."""

    session: Session
    config: Callable[[], Config]  # as the controls show it
    start: Callable[[Task[Any]], None]
    apply: Callable[[Config], None]  # set the controls, and compare


class Tab:
    def __init__(self, hooks: PanelHooks, title: str, kinds: set[str], invitation: str) -> None:
        self.hooks, self.title, self._kinds = hooks, title, kinds
        self.starters: dict[str, Any] = {}
        self.options = widgets.VBox()
        self.notice = widgets.HTML(pages.render("line", invitation, "quiet"))
        self.answer, self.actions = widgets.HTML(), row([])
        self.box = widgets.VBox([self.options, self.notice, self.answer, self.actions]).add_class(
            f"wb-tab-{title.lower()}"
        )
        self.shown: list[Answer] = []

    def offer(self, label: str, tooltip: str, task: Callable[[], Task[Any]], *options: Any) -> "Tab":
        self.starters[label] = button(label, lambda: self.start(task), tooltip, "primary")
        self.options.children += (row([self.starters[label], *options]),)
        return self

    def start(self, task: Callable[[], Task[Any]]) -> None:
        try:
            self.hooks.session.refuse_if_closed()
            self.hooks.start(task())
            self.notice.value = ""
        except Exception as error:  # noqa: BLE001 - a widget's callback would hide it
            self.notice.value = error_html(error)

    def redraw(self) -> None:
        every = results_in(self.hooks.session.results)
        answers = [answer for answer in every if isinstance(answer, Answer) and answer.kind in self._kinds]
        # The newest goes first, where the button that asked for it is still in sight.
        latest = list({type(answer): answer for answer in answers}.values())
        latest.sort(key=lambda answer: -list(map(id, answers)).index(id(answer)))
        if list(map(id, latest)) != list(map(id, self.shown)):
            self.shown, old = latest, self.actions.children
            self.answer.value = "".join(view_of(answer).html(answer) for answer in latest)
            self.actions.children = [action for answer in latest for action in self._actions(answer)]
            for action in old:
                action.close()

    def _actions(self, answer: Answer) -> list[Any]:
        if isinstance(answer, Profile):
            return self._tensorboard(Path(answer.logdir)) if answer.logdir else []
        if isinstance(answer, Compression):
            return _saving(answer)
        if isinstance(answer, Check):
            return [self._scaling(rule, config) for rule, config in answer.scalings.items()]
        configs = [finding.fix for finding in answer.findings] if isinstance(answer, Diagnosis) else []
        configs += [answer.best.config] if isinstance(answer, Tuning) and answer.best else []
        configs += [answer.config] if isinstance(answer, Capacity) and answer.config != answer.examined else []
        configs += [answer.suggestion] if isinstance(answer, Placement) else []
        return [self._applying(config) for config in dict.fromkeys(configs) if config and config != Config()]

    def _applying(self, config: Config) -> Any:
        tooltip = "Set the controls to this, and measure it"
        return button(f"Apply {wording.setting_name(config)}", lambda: self.hooks.apply(config), tooltip)

    def _scaling(self, rule: str, config: Config) -> Any:
        label = f"Check with learning rate {config.learning_rate:g} ({rule})"
        return button(
            label,
            lambda: self.start(lambda: check_task(self.hooks.session.workload, config)),
            "Scale it with the batch",
        )

    def _tensorboard(self, logdir: Path) -> list[Any]:
        link = widgets.HTML()

        def serve() -> None:
            link.value = pages.render("line", "Starting TensorBoard…", "quiet")
            try:
                link.value = pages.render("link", self.hooks.session.tensorboard(logdir))
            except Exception as error:  # noqa: BLE001 - a widget's callback would hide it
                link.value = error_html(error)

        start = button(
            "Open in TensorBoard", lambda: threading.Thread(target=serve, daemon=True).start(), "On loopback"
        )
        return [start, link]


def _saving(compression: Compression) -> list[Any]:
    made = [variant.name for variant in compression.variants if variant.status == "ok"]
    if not made:
        return []
    best, said = compression.recommended, widgets.HTML(layout={"width": "100%"})
    picker = widgets.Dropdown(
        options=made, value=best.name if best else made[0], description="Variant", style={"description_width": "auto"}
    )

    def save() -> None:
        variant = compression[picker.value]
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                path = variant.save(unused_name(variant.name))
            said.value = pages.render("lines", f"Wrote {path}. To run it:", variant.code(path))
        except Exception as error:  # noqa: BLE001 - a widget's callback would hide it
            said.value = error_html(error)

    return [picker, button("Save", save, "Write it beside the notebook"), said]
