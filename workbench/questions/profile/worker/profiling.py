"""Profile a few steps, after warm-up."""

import math
from pathlib import Path
from typing import Any

import tensorflow as tf

from workbench.compat import image_flows, optional
from workbench.errors import WorkloadError
from workbench.protocol.job import Job
from workbench.questions.profile.calls import TRACES, ProfileFields, ProfileSteps
from workbench.questions.profile.worker import eager, trace
from workbench.questions.profile.worker.attribution import Attribution
from workbench.worker.feed import for_fit
from workbench.worker.loop import Controller, Loop
from workbench.worker.setup import Setup
from workbench.worker.timing import turns
from workbench.worker.timing.cached_flows import FlowStandIns
from workbench.worker.timing.later_epochs import Planner

# The trace aims at this many seconds, within the limits below.
_SECONDS = 0.7
_LEAST_CALLS = 4
_MOST_CALLS = 30
_MOST_STEPS = 128


@ProfileSteps.handler
def profile_steps(job: Job[ProfileFields | None], call: ProfileSteps) -> None:
    optional.check_profile_plugin()
    setup = Setup(job.workload, job.config).apply()
    attribution = Attribution(setup.model, job.workload.origins)
    if setup.pipeline:
        setup.arguments["x"] = attribution.named(setup.pipeline)
    loop = setup.new_loop()
    setup.read_back(loop, loop.first_step(setup.warm_up_arguments()))
    later_epoch = None
    if setup.pipeline:
        planner = Planner(loop, setup.arguments, setup.readback, lambda _: None)
        later_epoch = planner.plan(setup.pipeline).pipeline
    elif image_flows.is_cached(setup.arguments["x"]):
        setup.arguments["x"] = FlowStandIns(setup.arguments["x"]).later_epoch()
    arguments = for_fit(setup.arguments, later_epoch)

    folder = call.logdir or job.folder
    timing = loop.run(arguments, _capture(loop, folder))
    in_python = {}
    if setup.readback.effective.eager:
        in_python = loop.run(arguments, _in_python(loop, timing["steps"]))
    job.send(timing | {"notes": _notes(setup)})
    latest = max(folder.glob(TRACES), default=None)
    if latest is None:
        raise WorkloadError(
            f"The profiler wrote no trace into {folder}. Check that the disk is not full."
        )
    notes: list[str] = []
    # Of an eager loop over arrays the profiler lists nothing, and Python's times are all there is.
    operations = trace.operations(latest, notes, may_be_empty=bool(in_python))
    job.send(attribution.times(operations, timing["steps"], in_python) | {"notes": notes})
    if call.logdir:
        job.send({"timeline": attribution.timeline(trace.events(latest))})


def _notes(setup: Setup) -> list[str]:
    effective = setup.readback.effective
    notes = setup.readback.without_effect()
    if effective.eager:
        notes.append(eager.NOTE)
    if effective.xla:
        notes.append("XLA fuses operations across layers, so part of the time cannot be assigned.")
    if effective.cache:
        notes.append("This is a later epoch, in which the stages before the cache do not run.")
    fused = effective.steps_per_execution or 1
    if fused > 1:
        notes.append(
            f"In the timeline and in TensorBoard, one step stands for a call of up to {fused}."
        )
    if setup.readback.provenance == "emulated":
        notes.append("The replicas are emulated on one CPU; their times are summed.")
    return notes


def _calls(loop: Loop, count: int, marked: bool = False) -> Controller[tuple[float, int]]:
    """Call the training function `count` times, and return the seconds and the steps."""
    start = loop.mark()
    for number in range(count):
        if marked:
            with tf.profiler.experimental.Trace("train", step_num=number, _r=1):
                yield from turns.one_call()
        else:
            yield from turns.one_call()
    end = loop.mark()
    return end.time - start.time, end.steps - start.steps


def _in_python(loop: Loop, count: int) -> Controller[dict[Any, float]]:
    yield from turns.one_call()
    with eager.python_seconds(loop.model) as parts:
        seconds, steps = yield from _calls(loop, max(1, count // loop.model.steps_per_execution))
    parts[None] = seconds - sum(parts.values())
    return {owner: value / steps for owner, value in parts.items()}


def _capture(loop: Loop, folder: Path) -> Controller[ProfileFields]:
    first = yield from turns.pilot(loop)
    fused = loop.model.steps_per_execution
    wanted = math.ceil(_SECONDS / first.step_seconds / fused)
    count = max(_LEAST_CALLS, min(_MOST_CALLS, _MOST_STEPS // fused, wanted))
    traces = -1
    while traces != loop.traces:  # repeat if a short last batch caused a new trace
        traces = loop.traces
        before = yield from _calls(loop, count)
    # Below level 3, operations that TensorFlow has found cheap are left out, and small layers with
    # them.
    options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=3)
    tf.profiler.experimental.start(str(folder), options)
    seconds, steps = yield from _calls(loop, count, marked=True)
    tf.profiler.experimental.stop()
    # Drain the buffers that filled while the trace was written.
    yield from _calls(loop, math.ceil(count / 4))
    after = yield from _calls(loop, count)
    plain = (before[0] + after[0]) / (before[1] + after[1])
    return {"steps": steps, "step_seconds": plain, "overhead": seconds / steps / plain - 1}
