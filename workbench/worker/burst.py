"""The entry point of a timed worker: restore the workload, apply a Config, and take turns."""

import os
import time

from workbench.capture.building import build
from workbench.config import changed
from workbench.records.messages import Part, Planning, Reading, Traced, Turn
from workbench.worker import parts, turns
from workbench.worker.devices import peak_host_memory
from workbench.worker.entry import Job, entry
from workbench.worker.feed import for_fit, may_wait, steps_in
from workbench.worker.later_epochs import Plan, Planner
from workbench.worker.loop import Script
from workbench.worker.pipeline.samples import without_waits
from workbench.worker.probes.retracing import TraceCounter
from workbench.worker.setup import Setup


@entry
def main(job: Job, part: Part = "whole", fused: int = 1, planning: Planning = "usual") -> None:
    setup = Setup(job.workload, job.config).apply()
    parts.isolate(setup, part, fused)
    _Burst(job, setup, planning).run()


@entry
def spare(job: Job) -> None:
    """Restore the workload ahead of need, and wait for a request that leaves the process's own knobs alone."""
    setup = Setup(job.workload, job.config)
    if setup.pipeline:
        build(without_waits(setup.pipeline))
    job.take(job.pause(Traced()))
    _Burst(job, setup.apply(job.config)).run()


class _Burst:
    def __init__(self, job: Job, setup: Setup, planning: Planning = "usual") -> None:
        self.job, self.setup, self.readback, self.planning = job, setup, setup.readback, planning
        self.cpu_seconds = 0.0
        self.loop = setup.loop()
        self.traces = TraceCounter()

    def run(self) -> None:
        setup = self.setup
        fused = setup.model.steps_per_execution
        if self.planning == "brief":
            parts.shorten_calls(setup)
        # A fit of its own: buffers that filled while the step was traced would flatter the steps after it.
        warm_up = setup.warm_up_arguments()
        started = time.perf_counter()
        first = self.loop.first_step(warm_up)
        self.readback.startup = first.time - started
        setup.read_back(self.loop, first)
        self.readback.effective = changed(self.readback.effective, steps_per_execution=fused)
        planner = Planner(self.loop, setup.arguments, self.readback, self._report, self.planning)
        pipeline = setup.pipeline
        if pipeline and self.planning == "brief":  # nothing is timed there, so other workers may trace meanwhile
            pipeline = planner.briefly_filled(pipeline)
        self.job.pause(Traced())

        plan = pipeline and planner.plan(pipeline)
        arguments = for_fit(setup.arguments, plan.pipeline if plan else None)
        if plan and plan.corrected:
            self.loop.run(arguments, self._miniature_turns(plan))
        waits = may_wait(plan.pipeline if plan else setup.arguments["x"])
        self.loop.run(arguments, turns.take_turns(self.loop, steps_in(arguments), waits, self._report))

    def _miniature_turns(self, plan: Plan) -> Script[None]:
        assert plan.corrected
        first = yield from turns.whole_epochs(self.loop)
        yield from turns.take_epoch_turns(self.loop, plan.corrected(first), self._report, plan.corrected)

    def _report(self, turn: Turn, pause: bool = False) -> None:
        readback = self.readback
        if readback.steady and readback.effective.xla and self.loop.shapes_vary:
            readback.steady = False
            readback.notes.append("XLA compiles again for each new shape of batch: this is the speed while it does.")
        readback.retracing = self.traces.findings()
        used = sum(os.times()[:4])
        reading = Reading(
            turn,
            readback,
            peak_host_memory() + readback.unheld_memory,
            self.setup.devices.peak_device_memory(),
            used - self.cpu_seconds,
            paused=pause,
        )
        self.cpu_seconds = used
        if pause:
            self.loop.before_pause()
        (self.job.pause if pause else self.job.send)(reading)
