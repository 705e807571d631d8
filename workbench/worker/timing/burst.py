"""The entry point of a timed worker: restore the workload, apply a Config, and take turns."""

import dataclasses
import time
from typing import NoReturn

from workbench.capture.building import build
from workbench.compat import image_flows
from workbench.config import changed
from workbench.protocol.calls import Burst, SpareBurst
from workbench.protocol.entry_point import Request
from workbench.protocol.job import Job
from workbench.protocol.job_costs import TimeJob
from workbench.protocol.messages import Traced, Turn, TurnReport
from workbench.worker.feed import may_wait, steps_in
from workbench.worker.pipeline.samples import without_waits
from workbench.worker.retracing import TraceCounter
from workbench.worker.setup import Setup, take_request
from workbench.worker.strategies.cluster import join
from workbench.worker.timing import parts, turns
from workbench.worker.timing.cached_flows import FlowStandIns
from workbench.worker.timing.job import JobTimer
from workbench.worker.timing.later_epochs import Planner

BurstJob = Job[Traced | TurnReport, Request | TimeJob]


@Burst.handler
def burst(job: BurstJob, call: Burst) -> NoReturn:
    setup = Setup(job.workload, job.config, cluster=join(job, call.hosts))
    setup.seed_pipeline()
    _Burst(job, setup.apply(), call).run()


@SpareBurst.handler
def spare_burst(job: BurstJob, _: SpareBurst) -> NoReturn:
    setup = Setup(job.workload, job.config)
    if setup.pipeline:
        build(without_waits(setup.pipeline))
    request = job.pause(Traced())
    assert isinstance(request, Request)
    take_request(job, request)
    _Burst(job, setup.apply(job.config), Burst()).run()


def _on_full_cache(setup: Setup) -> FlowStandIns | None:
    """If the data is a flow with a cache, put one in its place whose cache is full."""
    if not image_flows.is_cached(setup.arguments["x"]):
        return None
    flow = FlowStandIns(setup.arguments["x"])
    flow.note_the_rest(setup.readback)
    if steps := setup.script.steps_per_epoch:
        examples = steps * (setup.workload.description.written.batch_size or 1)
        flow.note_late_filling(setup.readback, examples, setup.script.epochs or 1)
    setup.arguments["x"] = flow.later_epoch()
    validation = (setup.own_validation or {}).get("x")
    if image_flows.is_cached(validation):
        setup.readback.extra_buffer_memory += FlowStandIns(validation).full_bytes
    return flow


class _Burst:
    def __init__(self, job: BurstJob, setup: Setup, call: Burst) -> None:
        self.flow = _on_full_cache(setup)
        if call.part in {"held", "fused"}:
            setup.arguments = parts.held_arguments(setup)
            self.flow = None
        self.job = job
        self.setup = setup
        self.call = call
        self.loop = setup.new_loop(call.part, call.fused)
        self.traces = TraceCounter(setup.readback.notes)
        self.job_timer = JobTimer(setup, self.loop)
        self.cpu_seconds = 0.0
        self.is_warming_up = True
        # The peaks of memory as they stood before a validation could raise them.
        self.peaks: tuple[int, int | None] | None = None

    def run(self) -> NoReturn:
        setup = self.setup
        loop = self.loop
        in_processes = setup.strategy.in_processes
        self._trace()
        planner = Planner(loop, setup.arguments, setup.readback, self._report, self.call.planning)
        pipeline = setup.pipeline
        # A brief fill times nothing, so other workers may trace meanwhile, and it keeps a cluster's
        # tasks in step.
        if pipeline and (self.call.planning == "brief" or in_processes):
            pipeline = planner.briefly_filled(pipeline, setup.strategy.agree)
        setup.readback.steady &= not in_processes  # a cluster is too large to keep warm
        self.job.pause(Traced())

        correction = None
        if pipeline and setup.pipeline and not in_processes:
            if self.call.times_first_epoch:
                planner.time_first_epoch(setup.pipeline)
            pipeline, correction = planner.plan(pipeline)
        times_first_epoch = self.call.times_first_epoch or self.call.planning != "brief"
        if self.flow and times_first_epoch and not in_processes:
            rate = self.flow.first_epoch_rate(loop, setup.feed(), self._report)
            setup.readback.first_epoch_throughput = rate
        arguments = setup.feed(pipeline)
        if self.job.is_follower:
            controller = turns.for_ever()
        elif correction:
            controller = turns.take_miniature_turns(loop, self._report, correction)
        else:
            waits = may_wait(pipeline or setup.arguments["x"])
            controller = turns.take_turns(loop, steps_in(arguments), waits, self._report)
        loop.run(arguments, controller)
        raise AssertionError("Only the kernel ends a burst.")

    def _trace(self) -> None:
        """Take the first step, and read the settings back.

        It gets a `fit` of its own: buffers that fill while it is traced would flatter later steps.
        """
        setup = self.setup
        readback = setup.readback
        fused = setup.model.steps_per_execution
        if self.call.planning == "brief" and not setup.strategy.in_processes:
            parts.shorten_calls(setup)
        arguments = setup.warm_up_arguments()
        started = time.perf_counter()
        first = self.loop.first_step(arguments)
        readback.startup = first.time - started + readback.preparing
        setup.read_back(self.loop, first)
        setup.devices.reset_device_peak()
        if fused != setup.model.steps_per_execution:
            readback.effective = changed(readback.effective, steps_per_execution=fused)

    def _report(self, turn: Turn, pause: bool = False) -> None:
        """Send a turn to the kernel. With `pause`, wait for the next, and time jobs meanwhile."""
        readback = self.setup.readback
        devices = self.setup.devices
        reason = self.loop.why_recompiled(bool(readback.effective.xla))
        if reason and not readback.recompiles:
            readback.steady = False
            readback.recompiles = True
            readback.notes.append(f"{reason}: this is the speed while it does.")
        readback.staleness = self.setup.strategy.staleness()
        readback.retracing = self.traces.findings()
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
            self.peaks = peaks
            costs = self.job_timer.time(command, turn.rate)
            self.cpu_seconds = devices.cpu_seconds()
            command = self.job.pause(dataclasses.replace(report, job=costs))
