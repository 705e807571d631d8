"""The panel's runs, each for real but as small as it can be, in a test's process or in a kernel."""

import dataclasses
import functools
import math
import sys

from tests import short_bursts
from workbench import Workbench
from workbench.measure.options import Task
from workbench.panel import panel, run_actions, runs, tabs
from workbench.runner import quiet


class ShortRuns:
    """Shortens the runs of the panels that are made from now on.

    Attributes:
        efforts: The effort of the runs with each name. A test of a verdict removes its entry.
        prepares: Whether a spare worker and the first look follow a run.
    """

    def __init__(self, replace=setattr):
        self.reset()
        request = runs.Runs.request
        prepare = runs.Runs._prepare
        on_progress = panel.Panel._on_progress

        def short_request(own, task, name, debounced):
            options = dataclasses.replace(task.options, effort=self.efforts.get(name, 1))
            request(own, Task(options, task.work), name, debounced)

        def prepare_if_wanted(own):
            if self.prepares:
                prepare(own)

        def show_and_hold(own, progress):
            on_progress(own, progress)
            self._wait_if_held(progress)

        replace(runs.Runs, "request", short_request)
        replace(runs.Runs, "_prepare", prepare_if_wanted)
        replace(panel.Panel, "_on_progress", show_and_hold)
        replace(panel, "_REDRAW_SECONDS", math.inf)  # a new bar is still drawn at once

    def reset(self):
        self.efforts = {"Run": 0.1, "Sweep": 0.5, "Placement": 0.1}
        self.prepares = False
        self.is_holding = False
        self._held = {}

    def hold(self, name, activity=""):
        """Make each run with this name wait at this activity until something stops it."""
        self._held[name] = activity

    def _wait_if_held(self, progress):
        cancel = quiet.current()
        if cancel is None or progress.activity == quiet.WAITING:
            return
        activity = self._held.get(runs._names.get(cancel))
        if activity is not None and progress.activity.startswith(activity):
            self.is_holding = True
            cancel.wait()
            self.is_holding = False


@functools.cache
def in_this_kernel():
    """Return the kernel's `ShortRuns`. The first call also shortens every tab's question."""
    short_bursts.shorten()
    tune_task = tabs.tune_task

    def tune_one_knob(workload, budget, max_memory, _knobs, *others):
        return tune_task(workload, budget, max_memory, {"parallel_map": [8]}, *others)

    tabs.tune_task = tune_one_knob
    run_actions.check_task = functools.partial(run_actions.check_task, seeds=2, epochs=0.5)
    return ShortRuns()


def for_a_lesson():
    """Shorten a lesson's panel and calls. Its data is large, so a check trains on part of it."""
    in_this_kernel()
    check = Workbench.check
    Workbench.check = lambda *args, **options: check(*args, **options | {"epochs": 0.25})


def clear_this_kernel():
    """End all that an earlier test has left in the kernel."""
    for earlier in list(panel._places):
        if earlier._is_open:
            earlier._close()
        earlier._session.close()
    panel._places.clear()
    if "keras" in sys.modules:
        sys.modules["keras"].backend.clear_session()  # layers are numbered from 0 again
    in_this_kernel().reset()
