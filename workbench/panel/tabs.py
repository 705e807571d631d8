"""A tab for each question besides `compare`: its options, its latest answer, and what can be done with that."""

import contextlib
import io
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.analysis import tasks
from workbench.analysis.session import Session
from workbench.analysis.tasks import Task
from workbench.config import Config
from workbench.config.knobs import KNOBS
from workbench.config.values import number, read_argument
from workbench.panel.controls import button, row
from workbench.records.answer import Answer
from workbench.records.capacity import Capacity
from workbench.records.check import Check
from workbench.records.compression import Compression
from workbench.records.diagnosis import Diagnosis
from workbench.records.placement import Placement
from workbench.records.profile import Profile
from workbench.records.tuning import Tuning
from workbench.views import pages, wording
from workbench.views.rows import answers_of


@dataclass(frozen=True)
class Host:
    """What a tab needs of the panel."""

    session: Session
    config: Callable[[], Config]  # as the controls show it
    start: Callable[[Task[Any]], None]
    apply: Callable[[Config], None]  # set the controls, and compare


class Tab:
    def __init__(self, host: Host, title: str, kinds: set[str], invitation: str) -> None:
        self.host, self.title, self._kinds = host, title, kinds
        self.starters: dict[str, Any] = {}
        self.options = widgets.VBox()
        self.notice = widgets.HTML(pages.render("line", invitation, "quiet"))
        self.answer, self.actions = widgets.HTML(), row([])
        self.box = widgets.VBox([self.options, self.notice, self.answer, self.actions]).add_class(
            f"wb-tab-{title.lower()}"
        )
        self._shown: list[Answer] = []

    def offer(self, label: str, tooltip: str, task: Callable[[], Task[Any]], *options: Any) -> "Tab":
        self.starters[label] = button(label, lambda: self.start(task), tooltip, "primary")
        self.options.children += (row([self.starters[label], *options]),)
        return self

    def start(self, task: Callable[[], Task[Any]]) -> None:
        try:
            self.host.session.refuse_if_closed()
            self.host.start(task())
            self.say("")
        except (TypeError, ValueError) as error:
            self.say(str(error))

    def say(self, problem: str) -> None:
        self.notice.value = pages.render("line", problem, "warning") if problem else ""

    def redraw(self) -> None:
        answers = [answer for answer in answers_of(self.host.session.results) if vars(answer)["kind"] in self._kinds]
        latest = list({type(answer): answer for answer in answers}.values())
        if list(map(id, latest)) != list(map(id, self._shown)):
            self._shown, old = latest, self.actions.children
            self.answer.value = "".join(map(pages.answer_fragment, latest))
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
        return button(f"Apply {wording.setting_name(config)}", lambda: self.host.apply(config), tooltip)

    def _scaling(self, rule: str, config: Config) -> Any:
        label = f"Check with learning rate {config.learning_rate:g} ({rule})"
        return button(
            label, lambda: self.start(lambda: self.host.session.tasks.check(config)), "Scale it with the batch"
        )

    def _tensorboard(self, logdir: Path) -> list[Any]:
        link = widgets.HTML()

        def serve() -> None:
            link.value = pages.render("line", "Starting TensorBoard…", "quiet")
            try:
                link.value = pages.render("link", self.host.session.tensorboard(logdir))
            except (OSError, ValueError) as error:
                link.value = pages.render("line", str(error), "warning")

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
        names = (f"{variant.name}{f'-{number}' * (number > 1)}" for number in itertools.count(1))
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                path = variant.save(next(name for name in names if not [*Path().glob(f"{name}.*"), *Path().glob(name)]))
            said.value = pages.render("lines", f"Wrote {path}. To run it:", variant.code(path))
        except (OSError, ValueError) as error:
            said.value = pages.render("line", str(error), "warning")

    return [picker, button("Save", save, "Write it beside the notebook"), said]


def _field(label: str, value: str, hint: str = "", width: int = 190) -> Any:
    style = {"description_width": "auto"}
    return widgets.Text(value, description=label, placeholder=hint, style=style, layout={"width": f"{width}px"})


def _tick(label: str, value: bool = False) -> Any:
    return widgets.Checkbox(value, description=label, indent=False, layout={"width": "auto"})


def make_tabs(host: Host) -> list[Tab]:
    ask, config = host.session.tasks, host.config
    tune_budget, tune_memory = _field("Budget", f"{tasks.TUNE_BUDGET:g} s"), _field("Max memory", "", "no limit")
    learning = _tick("Also batch size and precision")
    check_budget = _field("Budget", f"{tasks.CHECK_BUDGET:g} s")
    debug_budget, callbacks = _field("Budget", f"{tasks.DEBUG_BUDGET:g} s"), _tick("With my callbacks")
    debug_memory = _field("Max memory", "", "what is free")

    def tune() -> Task[Tuning]:
        more = {"batch_size", "precision"} if learning.value else set()
        knobs = [name for name, knob in KNOBS.items() if not knob.changes_learning or name in more]
        return ask.tune(tune_budget.value, tune_memory.value.strip() or None, knobs, host.session.split)

    return [
        Tab(host, "Diagnose", {"diagnosis"}, "Why is this setting slow? Each fix is measured.").offer(
            "Diagnose", "Split a step into its parts, and try fixes", lambda: ask.diagnose(config())
        ),
        Tab(host, "Profile", {"profile"}, f"Time for each layer and stage. The trace goes into {tasks.LOGDIR}").offer(
            "Profile", "Trace a few steps of this setting", lambda: ask.profile(config())
        ),
        Tab(host, "Tune", {"tuning"}, "Search for the fastest setting, from the code as written.").offer(
            "Tune", "Search within the budget", tune, tune_budget, tune_memory, learning
        ),
        Tab(host, "Check", {"check"}, "Does this setting learn as well as the code as written?").offer(
            "Check",
            "Train both, over three seeds",
            lambda: ask.check(config(), budget=check_budget.value),
            check_budget,
        ),
        Tab(host, "Code", {"code"}, "The lines that keep this setting in your own code.").offer(
            "Write code", "Plain TensorFlow and Keras", lambda: ask.code(config())
        ),
        Tab(
            host, "Debug", {"debug", "capacity"}, "Find the cause of a NaN, an error or a leak, or what fits in memory."
        )
        .offer(
            "Debug",
            "Train this setting until its first fault",
            lambda: ask.debug(config(), debug_budget.value, callbacks.value),
            debug_budget,
            callbacks,
        )
        .offer(
            "What fits?",
            "Find the largest batch under the limit",
            lambda: ask.capacity(debug_memory.value.strip() or None, config()),
            debug_memory,
        ),
        _scale_tab(host),
        _inference_tab(host),
    ]


def _given(field: Any) -> Any:
    return field.value.strip() or None


def _scale_tab(host: Host) -> Tab:
    ask, config = host.session.tasks, host.config
    replicas, link = _field("Replicas", "1, 2", width=140), _field("Link (Mbit/s)", "", "loopback")
    multicast, straggler = _tick("Multicast", True), _field("Straggler", "", "such as 50 ms")
    pins = _field("Pins", "", "layer@CPU:1 other@layer", 400)
    epochs = _field("Epochs", str(ask.subject.epochs or tasks.FIT_EPOCHS), width=140)
    checkpoint = _field("Checkpoints", "", "a folder", 254)

    def scale() -> Task[Any]:
        speed = _given(link) and read_argument("The link", number, link.value)
        return ask.scale(replicas.value, speed, multicast.value, _given(straggler), config=config())

    def place() -> Task[Any]:
        return ask.placement(config(), _given(pins))

    def train() -> Task[Any]:
        return host.session.fit(*ask.fit(config(), _given(epochs), _given(checkpoint)))

    invitation = "Compare ways to distribute, see what runs on which device, or train your model under this setting."
    return (
        Tab(host, "Scale", {"scaling", "placement", "training"}, invitation)
        .offer("Scale", "Every scheme in one loop", scale, replicas, link, multicast, straggler)
        .offer("Placement", "Read TensorFlow's graphs, and suggest a split", place, pins)
        .offer("Train", "For real: this changes your model's weights", train, epochs, checkpoint)
    )


def _inference_tab(host: Host) -> Tab:
    tolerance = _field("May lose", f"{tasks.TOLERANCE:g}", width=150)
    size, latency = _field("Max size", "", "no limit"), _field("Max latency", "", "no limit")

    def compress() -> Task[Any]:
        return host.session.on_live_model(host.session.tasks.compress(tolerance.value, _given(size), _given(latency)))

    invitation = "What should you ship? It starts from your model as it is now, so train it first."
    return Tab(host, "Inference", {"compression"}, invitation).offer(
        "Compress", "Quantize, prune and measure", compress, tolerance, size, latency
    )
