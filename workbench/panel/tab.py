"""One tab: its options, its latest answer, and what can be done with that."""

import contextlib
import io
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.config import Config
from workbench.measure.options import Task, WorkloadInfo
from workbench.panel.controls import button, close_widgets, dropdown, error_html, row
from workbench.questions.capacity.record import Capacity
from workbench.questions.check.record import Check
from workbench.questions.check.run import check_task
from workbench.questions.compress.record import Compression, has_file
from workbench.questions.compress.view import title as variant_title
from workbench.questions.diagnose.record import Diagnosis
from workbench.questions.placement.record import Placement
from workbench.questions.profile.record import Profile
from workbench.questions.profile.tensorboard import frame_if_remote
from workbench.questions.tune.record import Tuning
from workbench.results.answer import Answer
from workbench.results.files import unused_name
from workbench.session import Session
from workbench.views import pages, wording
from workbench.views.report import Rendered
from workbench.views.view import results_in, view_of

MakeTask = Callable[[WorkloadInfo, Config], Task[Any]]  # gets the setting that the controls show


@dataclass(frozen=True)
class PanelHooks:
    """What a tab needs of the panel."""

    session: Session
    config: Callable[[], Config]  # the setting that the controls show
    start: Callable[[Task[Any], str], None]  # with the name by which others refer to it
    restore: Callable[[Config], None]  # sets the controls to a Config
    apply: Callable[[Config], None]  # sets the controls to a Config, and measures it


class Tab:
    def __init__(
        self, hooks: PanelHooks, title: str, kinds: set[str], introduction: str = ""
    ) -> None:
        self.hooks, self.title, self._kinds = hooks, title, kinds
        self.starters: dict[str, Any] = {}
        self.options = widgets.VBox()
        self.notice = widgets.HTML(pages.render("line", introduction, "quiet"))
        self.answer, self.actions = widgets.HTML(), row([])
        self.box = widgets.VBox([self.options, self.notice, self.answer, self.actions])
        self.box.add_class(f"wb-tab-{title.lower()}")
        self.shown: list[Answer] = []
        self.blocks: list[Rendered] = []  # the same answers, for the static copy
        self._parts: dict[int, Rendered] = {}  # by the id of an answer in `shown`
        self._in_view: list[int] = []

    def add_starter(
        self, label: str, tooltip: str, make_task: MakeTask, *options: Any, question: str = ""
    ) -> None:
        """Add a row with a button that starts a question, and the widgets of that question's options.

        `question` names one that some kinds of code lack.
        """
        self.starters[label] = button(
            label, lambda: self.start(make_task, label), tooltip, "primary"
        )
        if reason := self.hooks.session.workload.capabilities.lacks.get(question):
            self.starters[label].disabled = True
            close_widgets(options)
            options = (
                widgets.HTML(pages.render("line", f"Not for this code: {reason}.", "quiet")),
            )
        self.options.children += (row([self.starters[label], *options]),)

    def start(self, make_task: MakeTask, name: str) -> None:
        try:
            self.hooks.session.refuse_if_closed()
            self.hooks.start(make_task(self.hooks.session.workload, self.hooks.config()), name)
            self.notice.value = ""
        except Exception as error:  # noqa: BLE001 - a widget's callback would hide it
            self.notice.value = error_html(error)

    def _topic(self, answer: Answer) -> object:
        """Of the answers on one topic, only the latest is shown."""
        return type(answer)

    def _is_in_view(self, answer: Answer) -> bool:
        return True

    def _answers(self) -> list[Answer]:
        every = results_in(self.hooks.session.results)
        return [
            answer for answer in every if isinstance(answer, Answer) and answer.kind in self._kinds
        ]

    def _caveat(self, answer: Answer) -> str:
        return wording.caveat(answer, self.hooks.session.mismatch(answer))

    def _standing(self) -> list[Answer]:
        """Return the latest answer on each topic.

        One that was stopped or failed replaces no finished one.
        """
        by_topic: dict[object, list[Answer]] = {}
        # The newest goes first, where the button that asked for it is still in sight.
        for answer in reversed(self._answers()):
            by_topic.setdefault(self._topic(answer), []).append(answer)
        standing = []
        for latest, *earlier in by_topic.values():
            finished = next((answer for answer in earlier if answer.status == "ok"), None)
            if latest.status == "ok" or not finished:
                standing.append(latest)
            elif latest.status == "cancelled" and not self._caveat(finished):
                standing += [finished, latest]
            else:
                standing += [latest, finished]
        return standing

    def redraw(self, said: Sequence[str]) -> None:
        """`said` are the warnings that the panel shows elsewhere."""
        latest = self._standing()
        self._parts = {
            id(answer): self._parts.get(id(answer)) or _part(answer) for answer in latest
        }
        self.shown, self.blocks, html, said = latest, [], "", list(said)
        for answer in latest:
            part = replace(self._parts[id(answer)].without(said), caveat=self._caveat(answer))
            self.blocks.append(part)
            if self._is_in_view(answer):
                html += pages.render("answer", part)
                said += part.warnings
        in_view = list(filter(self._is_in_view, latest))
        if (html, list(map(id, in_view))) != (self.answer.value, self._in_view):
            self.answer.value, self._in_view, old = (
                html,
                list(map(id, in_view)),
                self.actions.children,
            )
            self.actions.children = self._actions_of(in_view)
            close_widgets(old)

    def _actions_of(self, answers: list[Answer]) -> list[Any]:
        """Of the answers on one topic, the first that has any actions gives them."""
        by_topic: dict[object, list[Any]] = {}
        for answer in answers:
            topic = self._topic(answer)
            by_topic[topic] = by_topic.get(topic) or self._actions(answer)
        return [action for actions in by_topic.values() for action in actions]

    def _actions(self, answer: Answer) -> list[Any]:
        if isinstance(answer, Profile):
            return self._tensorboard_widgets(Path(answer.logdir)) if answer.logdir else []
        if isinstance(answer, Compression):
            return _save_widgets(answer, is_stale=bool(self.hooks.session.mismatch(answer)))
        if isinstance(answer, Check):
            return [self._scaling_button(rule, config) for rule, config in answer.scalings.items()]
        configs = (
            [finding.fix for finding in answer.findings] if isinstance(answer, Diagnosis) else []
        )
        configs += [answer.best.config] if isinstance(answer, Tuning) and answer.best else []
        configs += (
            [answer.config]
            if isinstance(answer, Capacity) and answer.config != answer.examined
            else []
        )
        configs += [answer.suggestion] if isinstance(answer, Placement) else []
        return [
            self._apply_button(config)
            for config in dict.fromkeys(configs)
            if config and config != Config()
        ]

    def _apply_button(self, config: Config) -> Any:
        name = wording.setting_name(config)
        ((short, _),) = wording.shortened([name])
        return button(
            f"Apply {short}",
            lambda: self.hooks.apply(config),
            f"Set the controls to {name}, and measure it",
        )

    def _scaling_button(self, rule: str, config: Config) -> Any:
        label = f"Check with learning rate {config.learning_rate:g} ({rule})"
        tooltip = "Scale it with the batch"
        return button(
            label,
            lambda: self.start(lambda workload, _: check_task(workload, config), "Check"),
            tooltip,
        )

    def _tensorboard_widgets(self, logdir: Path) -> list[Any]:
        link, inline = widgets.HTML(), widgets.Output(layout={"width": "100%"})

        def serve() -> None:
            link.value = pages.render("line", "Starting TensorBoard…", "quiet")
            try:
                address = self.hooks.session.tensorboard(logdir)
                frame = frame_if_remote(address)
                link.value, inline.outputs = "" if frame else pages.render("link", address), ()
                if frame:
                    inline.append_display_data(frame)
            except Exception as error:  # noqa: BLE001 - a widget's callback would hide it
                link.value = error_html(error)

        def start() -> None:
            threading.Thread(target=serve, daemon=True).start()

        return [button("Open in TensorBoard", start, "On loopback"), link, inline]


def _part(answer: Answer) -> Rendered:
    (part,) = view_of(answer).parts(answer, "")
    # Save gives the code for the file that it wrote.
    return (
        replace(part, section=replace(part.section, code=""))
        if isinstance(answer, Compression)
        else part
    )


def _save_widgets(compression: Compression, is_stale: bool) -> list[Any]:
    if not any(variant.status == "ok" for variant in compression.variants):
        return []
    made = [variant.name for variant in compression.variants if has_file(variant)]
    if is_stale or not made:
        why = (
            "These variants are not of the model as it is now."
            if is_stale
            else "Results files hold no models."
        )
        return [
            widgets.HTML(
                pages.render("line", f"{why} To save a variant, press Compress again.", "warning")
            )
        ]
    best, notice = compression.recommended, widgets.HTML(layout={"width": "100%"})
    picker = dropdown(
        "Variant",
        options=[(variant_title(name), name) for name in made],
        value=best.name if best else made[0],
    )

    def save() -> None:
        variant = compression[picker.value]
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                path = variant.save(unused_name(variant.name))
            notice.value = pages.render("lines", f"Wrote {path}. To run it:", variant.code(path))
        except Exception as error:  # noqa: BLE001 - a widget's callback would hide it
            notice.value = error_html(error)

    return [picker, button("Save", save, "Write it beside the notebook"), notice]
