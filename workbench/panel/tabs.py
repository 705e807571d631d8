"""The tabs for the questions besides `compare`, and the options of each."""

from typing import Any

import ipywidgets as widgets

from workbench.config.knobs import KNOBS
from workbench.panel.tab import Host, Tab
from workbench.questions import tasks
from workbench.questions.compress.run import TOLERANCE, Wishes
from workbench.questions.scale.run import Experiment
from workbench.questions.tasks import Task
from workbench.questions.tune.record import Tuning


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
        return ask.scale(Experiment.read(replicas.value, _given(link), multicast.value, _given(straggler)), config())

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
    tolerance = _field("May lose", f"{TOLERANCE:g}", width=150)
    size, latency = _field("Max size", "", "no limit"), _field("Max latency", "", "no limit")

    def compress() -> Task[Any]:
        wishes = Wishes.read(tolerance.value, _given(size), _given(latency))
        return host.session.on_live_model(host.session.tasks.compress(wishes))

    invitation = "What should you ship? It starts from your model as it is now, so train it first."
    return Tab(host, "Inference", {"compression"}, invitation).offer(
        "Compress", "Quantize, prune and measure", compress, tolerance, size, latency
    )
