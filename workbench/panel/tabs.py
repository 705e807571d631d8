"""The tabs for the questions besides `compare`, and the options of each."""

from typing import Any

import ipywidgets as widgets

from workbench.config.knobs import KNOBS
from workbench.measure.options import Task
from workbench.panel.tab import PanelHooks, Tab
from workbench.questions.capacity.run import capacity_task
from workbench.questions.check.run import CHECK_BUDGET, check_task
from workbench.questions.code.run import code_task
from workbench.questions.compress.options import TOLERANCE, CompressOptions
from workbench.questions.compress.run import compress_task
from workbench.questions.debug.run import DEBUG_BUDGET, debug_task
from workbench.questions.diagnose.run import diagnose_task
from workbench.questions.fit.run import FIT_EPOCHS, plan_fit
from workbench.questions.placement.run import placement_task
from workbench.questions.profile.run import LOGDIR, profile_task
from workbench.questions.scale.options import ScaleOptions
from workbench.questions.scale.run import scale_task
from workbench.questions.tune.record import Tuning
from workbench.questions.tune.run import TUNE_BUDGET, tune_task


def _field(label: str, value: str, hint: str = "", width: int = 190) -> Any:
    style = {"description_width": "auto"}
    return widgets.Text(value, description=label, placeholder=hint, style=style, layout={"width": f"{width}px"})


def _tick(label: str, value: bool = False) -> Any:
    return widgets.Checkbox(value, description=label, indent=False, layout={"width": "auto"})


def make_tabs(hooks: PanelHooks) -> list[Tab]:
    session, config = hooks.session, hooks.config
    tune_budget, tune_memory = _field("Budget", f"{TUNE_BUDGET:g} s"), _field("Max memory", "", "no limit")
    learning = _tick("Also batch size and precision")
    check_budget = _field("Budget", f"{CHECK_BUDGET:g} s")
    debug_budget, callbacks = _field("Budget", f"{DEBUG_BUDGET:g} s"), _tick("With my callbacks")
    debug_memory = _field("Max memory", "", "what is free")

    def tune() -> Task[Tuning]:
        more = {"batch_size", "precision"} if learning.value else set()
        knobs = [name for name, knob in KNOBS.items() if not knob.changes_learning or name in more]
        return tune_task(
            session.workload, tune_budget.value, tune_memory.value.strip() or None, knobs, hooks.session.split
        )

    return [
        Tab(hooks, "Diagnose", {"diagnosis"}, "Why is this setting slow? Each fix is measured.").offer(
            "Diagnose", "Split a step into its parts, and try fixes", lambda: diagnose_task(session.workload, config())
        ),
        Tab(hooks, "Profile", {"profile"}, f"Time for each layer and stage. The trace goes into {LOGDIR}").offer(
            "Profile", "Trace a few steps of this setting", lambda: profile_task(session.workload, config())
        ),
        Tab(hooks, "Tune", {"tuning"}, "Search for the fastest setting, from the code as written.").offer(
            "Tune", "Search within the budget", tune, tune_budget, tune_memory, learning
        ),
        Tab(hooks, "Check", {"check"}, "Does this setting learn as well as the code as written?").offer(
            "Check",
            "Train both, over three seeds",
            lambda: check_task(session.workload, config(), budget=check_budget.value),
            check_budget,
        ),
        Tab(hooks, "Code", {"code"}, "The lines that keep this setting in your own code.").offer(
            "Write code", "Plain TensorFlow and Keras", lambda: code_task(session.workload, config())
        ),
        Tab(
            hooks,
            "Debug",
            {"debug", "capacity"},
            "Find the cause of a NaN, an error or a leak, or what fits in memory.",
        )
        .offer(
            "Debug",
            "Train this setting until its first fault",
            lambda: debug_task(session.workload, config(), debug_budget.value, callbacks.value),
            debug_budget,
            callbacks,
        )
        .offer(
            "What fits?",
            "Find the largest batch under the limit",
            lambda: capacity_task(session.workload, debug_memory.value.strip() or None, config()),
            debug_memory,
        ),
        _scale_tab(hooks),
        _inference_tab(hooks),
    ]


def _given(field: Any) -> Any:
    return field.value.strip() or None


def _scale_tab(hooks: PanelHooks) -> Tab:
    session, config = hooks.session, hooks.config
    replicas, link = _field("Replicas", "1, 2", width=140), _field("Link (Mbit/s)", "", "loopback")
    multicast, straggler = _tick("Multicast", True), _field("Straggler", "", "such as 50 ms")
    pins = _field("Pins", "", "layer@CPU:1 other@layer", 400)
    epochs = _field("Epochs", str(session.workload.epochs or FIT_EPOCHS), width=140)
    checkpoint = _field("Checkpoints", "", "a folder", 254)

    def scale() -> Task[Any]:
        return scale_task(
            session.workload,
            ScaleOptions.read(replicas.value, _given(link), multicast.value, _given(straggler)),
            config(),
        )

    def place() -> Task[Any]:
        return placement_task(session.workload, config(), _given(pins))

    def train() -> Task[Any]:
        return hooks.session.fit(*plan_fit(session.workload, config(), _given(epochs), _given(checkpoint)))

    invitation = "Compare ways to distribute, see what runs on which device, or train your model under this setting."
    return (
        Tab(hooks, "Scale", {"scaling", "placement", "training"}, invitation)
        .offer("Scale", "Every scheme in one loop", scale, replicas, link, multicast, straggler)
        .offer("Placement", "Read TensorFlow's graphs, and suggest a split", place, pins)
        .offer("Train", "For real: this changes your model's weights", train, epochs, checkpoint)
    )


def _inference_tab(hooks: PanelHooks) -> Tab:
    tolerance = _field("May lose", f"{TOLERANCE:g}", width=150)
    size, latency = _field("Max size", "", "no limit"), _field("Max latency", "", "no limit")

    def compress() -> Task[Any]:
        asked = CompressOptions.read(tolerance.value, _given(size), _given(latency))
        return hooks.session.on_live_model(compress_task(hooks.session.workload, asked))

    invitation = "What should you ship? It starts from your model as it is now, so train it first."
    return Tab(hooks, "Inference", {"compression"}, invitation).offer(
        "Compress", "Quantize, prune and measure", compress, tolerance, size, latency
    )
