"""The tabs for the questions besides `compare`, and the options of each."""

from typing import Any

import ipywidgets as widgets

from workbench.config import Config
from workbench.measure.options import Task, WorkloadInfo
from workbench.panel.controls import field, given
from workbench.panel.tab import PanelHooks, Tab
from workbench.questions.capacity.run import capacity_task
from workbench.questions.compress.options import TOLERANCE, CompressOptions
from workbench.questions.compress.run import compress_task
from workbench.questions.debug.run import DEBUG_BUDGET, debug_task
from workbench.questions.diagnose.run import diagnose_task
from workbench.questions.estimate.run import estimate_task
from workbench.questions.placement.run import placement_task
from workbench.questions.profile.run import LOGDIR, profile_task
from workbench.questions.scale.options import ScaleOptions
from workbench.questions.scale.run import scale_task
from workbench.questions.tune.run import TUNE_BUDGET, tune_task
from workbench.questions.tune.space import read_knobs


def _checkbox(label: str, value: bool = False) -> Any:
    return widgets.Checkbox(value, description=label, indent=False, layout={"width": "auto"})


def make_tabs(hooks: PanelHooks, train: Tab) -> list[Tab]:
    return [_diagnose(hooks), _tune(hooks), _debug(hooks), _scale(hooks), train, _ship(hooks)]


def _diagnose(hooks: PanelHooks) -> Tab:
    epochs, callbacks = field("Epochs", "", "yours", 140), _checkbox("With my callbacks")

    def diagnose(workload: WorkloadInfo, config: Config) -> Task[Any]:
        return diagnose_task(workload, config, callbacks=callbacks.value)

    def estimate(workload: WorkloadInfo, config: Config) -> Task[Any]:
        return estimate_task(workload, config, given(epochs), callbacks.value)

    introduction = "Why is this setting slow, and how long does its job take? Each fix is measured."
    tab = Tab(hooks, "Diagnose", {"diagnosis", "estimate", "profile"}, introduction)
    tab.add_starter(
        "Diagnose", "Split the job and a step into their parts, and try fixes", diagnose, callbacks
    )
    tab.add_starter("Estimate", "How long the whole fit would take", estimate, epochs)
    tab.add_starter(
        "Profile", f"Time each layer and stage. The trace goes into {LOGDIR}", profile_task
    )
    return tab


def _tune(hooks: PanelHooks) -> Tab:
    budget, memory = field("Budget", f"{TUNE_BUDGET:g} s"), field("Max memory", "", "no limit")
    learning, callbacks = _checkbox("Also batch size and precision"), _checkbox("With my callbacks")

    def tune(workload: WorkloadInfo, _: Config) -> Task[Any]:
        knobs = [*read_knobs(None), "batch_size", "precision"] if learning.value else None
        return tune_task(
            workload, budget.value, given(memory), knobs, hooks.session.known, callbacks.value
        )

    tab = Tab(
        hooks, "Tune", {"tuning"}, "Search for the fastest setting, from the code as written."
    )
    tab.add_starter("Tune", "Search within the budget", tune, budget, memory, learning, callbacks)
    return tab


def _debug(hooks: PanelHooks) -> Tab:
    budget, callbacks = field("Budget", f"{DEBUG_BUDGET:g} s"), _checkbox("With my callbacks")
    memory = field("Max memory", "", "what is free")

    def debug(workload: WorkloadInfo, config: Config) -> Task[Any]:
        return debug_task(workload, config, budget.value, callbacks.value)

    def capacity(workload: WorkloadInfo, config: Config) -> Task[Any]:
        return capacity_task(workload, given(memory), config)

    introduction = (
        "Find the cause of a NaN, an error, a leak or wrong learning, or what fits in memory."
    )
    tab = Tab(hooks, "Debug", {"debug", "capacity"}, introduction)
    tab.add_starter(
        "Debug",
        "Train this setting until its first fault",
        debug,
        budget,
        callbacks,
        question="debug",
    )
    tab.add_starter("What fits?", "Find the largest batch under the limit", capacity, memory)
    return tab


def _scale(hooks: PanelHooks) -> Tab:
    replicas, link = field("Replicas", "1, 2", width=140), field("Link (Mbit/s)", "", "loopback")
    multicast, straggler = _checkbox("Multicast", True), field("Straggler", "", "such as 50 ms")
    pins = field("Pins", "", "layer@CPU:1 other@layer", 400)

    def scale(workload: WorkloadInfo, config: Config) -> Task[Any]:
        options = ScaleOptions.read(replicas.value, given(link), multicast.value, given(straggler))
        return scale_task(workload, options, config)

    def place(workload: WorkloadInfo, config: Config) -> Task[Any]:
        return placement_task(workload, config, given(pins))

    introduction = "Compare ways to distribute, or see what runs on which device."
    tab = Tab(hooks, "Scale", {"scaling", "placement"}, introduction)
    tab.add_starter(
        "Scale",
        "Every scheme in one loop",
        scale,
        replicas,
        link,
        multicast,
        straggler,
        question="scale",
    )
    tab.add_starter(
        "Placement",
        "Read TensorFlow's graphs, and suggest a split",
        place,
        pins,
        question="placement",
    )
    return tab


def _ship(hooks: PanelHooks) -> Tab:
    tolerance = field("May lose", f"{TOLERANCE:g}", width=150)
    size, latency = field("Max size", "", "no limit"), field("Max latency", "", "no limit")

    def compress(workload: WorkloadInfo, _: Config) -> Task[Any]:
        options = CompressOptions.read(tolerance.value, given(size), given(latency))
        return hooks.session.on_live_model(compress_task(workload, options))

    introduction = (
        "What should you ship? It starts from your model as it is now, so train it first."
    )
    tab = Tab(hooks, "Ship", {"compression"}, introduction)
    tab.add_starter(
        "Compress",
        "Quantize, prune and measure",
        compress,
        tolerance,
        size,
        latency,
        question="compress",
    )
    return tab
