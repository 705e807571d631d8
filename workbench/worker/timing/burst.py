"""The entry point of a timed worker: restore the workload, apply a Config, and take turns."""

import dataclasses
import time
from typing import NoReturn

from workbench.capture.building import build
from workbench.config import changed
from workbench.protocol.calls import Burst, SpareBurst
from workbench.protocol.entry_point import Request
from workbench.protocol.job import Job
from workbench.protocol.job_costs import TimeJob
from workbench.protocol.messages import Traced, Turn, TurnReport
from workbench.worker.feed import may_wait, steps_in
from workbench.worker.loop import Controller, Loop
from workbench.worker.pipeline.samples import without_waits
from workbench.worker.retracing import TraceCounter
from workbench.worker.setup import Setup, take_request
from workbench.worker.strategies.cluster import join
from workbench.worker.timing import parts, turns
from workbench.worker.timing.job import JobTimer
from workbench.worker.timing.later_epochs import Plan, Planner

BurstJob = Job[Traced | TurnReport, Request | TimeJob]


@Burst.handler
def burst(job: BurstJob, call: Burst) -> NoReturn:
    setup = Setup(job.workload, job.config, cluster=join(job, call.hosts))
    setup.seed_pipeline()
    setup.apply()
    _Burst(job, setup, parts.isolated(setup, call.part, call.fused), call).run()


@SpareBurst.handler
def spare_burst(job: BurstJob, _: SpareBurst) -> NoReturn:
    setup = Setup(job.workload, job.config)
    if setup.pipeline:
        build(without_waits(setup.pipeline))
    request = job.pause(Traced())
    assert isinstance(request, Request)
    take_request(job, request)
    _Burst(job, setup, setup.apply(job.config).new_loop(), Burst()).run()


class _Burst:
    def __init__(self, job: BurstJob, setup: Setup, loop: Loop, call: Burst) -> None:
        self.job, self.setup, self.readback, self.planning = (
            job,
            setup,
            setup.readback,
            call.planning,
        )
        self.call = call
        self.cpu_seconds = 0.0
        self.loop = loop
        self.traces = TraceCounter(self.readback.notes)
        self.is_warming_up = True
        self.job_timer = JobTimer(setup, self.loop)
        # As they stood before a validation could raise them.
        self.peaks: tuple[int, int | None] | None = None

    def run(self) -> NoReturn:
        setup = self.setup
        fused, in_processes = setup.model.steps_per_execution, setup.strategy.in_processes
        if self.planning == "brief" and not in_processes:
            parts.shorten_calls(setup)
        # A fit of its own: buffers that filled while the step was traced would flatter the steps
        # after it.
        warm_up = setup.warm_up_arguments()
        started = time.perf_counter()
        first = self.loop.first_step(warm_up)
        self.readback.startup = first.time - started + self.readback.preparing
        setup.read_back(self.loop, first)
        setup.devices.reset_device_peak()
        if fused != setup.model.steps_per_execution:
            self.readback.effective = changed(self.readback.effective, steps_per_execution=fused)
        planner = Planner(self.loop, setup.arguments, self.readback, self._report, self.planning)
        pipeline = setup.pipeline
        # A brief fill times nothing, so other workers may trace meanwhile, and it keeps a cluster's
        # tasks in step.
        if pipeline and (self.planning == "brief" or in_processes):
            pipeline = planner.briefly_filled(pipeline, setup.strategy.agree)
        self.readback.steady &= not in_processes  # a cluster is too large to keep warm
        self.job.pause(Traced())

        if setup.pipeline and self.call.times_first_epoch and not in_processes:
            planner.time_first_epoch(setup.pipeline)
        plan = pipeline and (Plan(pipeline) if in_processes else planner.plan(pipeline))
        arguments = setup.feed(plan.pipeline if plan else None)
        if self.job.is_follower:
            self.loop.run(arguments, turns.for_ever())
        if plan and plan.corrected:
            self.loop.run(arguments, self._miniature_turns(plan))
        waits = may_wait(plan.pipeline if plan else setup.arguments["x"])
        self.loop.run(
            arguments, turns.take_turns(self.loop, steps_in(arguments), waits, self._report)
        )
        raise AssertionError("Only the kernel ends a burst.")

    def _miniature_turns(self, plan: Plan) -> Controller[None]:
        assert plan.corrected
        first = yield from turns.whole_epochs(self.loop)
        yield from turns.take_epoch_turns(
            self.loop, plan.corrected(first), self._report, plan.corrected
        )

    def _report(self, turn: Turn, pause: bool = False) -> None:
        readback = self.readback
        if not readback.recompiles and (
            why := self.loop.why_recompiled(bool(readback.effective.xla))
        ):
            readback.steady, readback.recompiles = False, True
            readback.notes.append(f"{why}: this is the speed while it does.")
        readback.staleness = self.setup.strategy.staleness()
        readback.retracing = self.traces.findings()
        devices = self.setup.devices
        used = devices.cpu_seconds()
        peaks = self.peaks or (
            devices.peak_host_memory() + readback.extra_buffer_memory,
            devices.peak_device_memory(),
        )
        report = TurnReport(turn, readback, *peaks, used - self.cpu_seconds, paused=pause)
        self.cpu_seconds = used
        # cuDNN tries out algorithms for each new shape, in scratch memory that it can spare.
        if self.is_warming_up:
            devices.reset_device_peak()
            self.is_warming_up = not pause
        if not pause:
            self.job.send(report)
            return
        self.loop.before_pause()
        command = self.job.pause(report)
        while isinstance(command, TimeJob):
            self.peaks, costs = peaks, self.job_timer.time(command, turn.rate)
            self.cpu_seconds = devices.cpu_seconds()
            command = self.job.pause(dataclasses.replace(report, job=costs))
