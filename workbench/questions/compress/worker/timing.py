"""Time one variant, in a process of its own."""

import time
from typing import Any, NoReturn

import psutil

from workbench.compat import optional
from workbench.protocol.job import Job
from workbench.protocol.messages import Turn
from workbench.questions.compress.calls import CallTimes, TimeVariant, VariantLoaded
from workbench.questions.compress.options import IN_TENSORFLOW
from workbench.questions.compress.record import SAVED_MODEL, TFLITE
from workbench.questions.compress.worker.evaluator import Evaluator, Predict
from workbench.questions.compress.worker.examples import Arrays, Examples, open_timed
from workbench.questions.compress.worker.runtimes import in_litert, in_saved_model, in_tensorflow
from workbench.questions.compress.worker.setup import same_setup
from workbench.worker.devices import choose_gpus, peak_host_memory, reset_host_peak

_TURN_SECONDS = 0.008
_LEAST_CALLS = 3


@TimeVariant.handler
def time_variant(job: Job[VariantLoaded | CallTimes], call: TimeVariant) -> NoReturn:
    files = call.variant.files
    runtime = call.variant.fields["runtime"]
    names, one, many = open_timed(call.folder)
    if runtime == "litert":
        optional.litert()  # a library is no part of a variant's memory
        before = _start_counting_memory()
        # Each shape has its own interpreter, since a change of shape allocates anew.
        single = in_litert(files[TFLITE], names)
        batched = in_litert(files[TFLITE], names)
    elif call.variant.name in IN_TENSORFLOW:
        examples = Examples.open(call.folder)
        before = _start_counting_memory()
        model = same_setup(job).model
        single = batched = in_tensorflow(runtime, model, examples)
    else:
        choose_gpus(job.workload.description.settings)
        before = _start_counting_memory()
        single = batched = in_saved_model(files[SAVED_MODEL])
    single(one)
    batched(many)
    fields: dict[str, Any] = {"memory": max(0, peak_host_memory() - before)}
    if call.variant.name in IN_TENSORFLOW:  # the others were judged when they were built
        fields |= Evaluator(model, examples, call.settings.metric).fields(batched)
    job.pause(VariantLoaded(fields))
    while True:
        latencies = _time_calls(single, one, _LEAST_CALLS)
        batches = _time_calls(batched, many, 1)
        job.pause(CallTimes(latencies, Turn(call.settings.batch_size * len(batches), sum(batches))))


def _start_counting_memory() -> int:
    """Reset the process's peak memory, and return what it holds now."""
    reset_host_peak()
    return int(psutil.Process().memory_info().rss)


def _time_calls(predict: Predict, inputs: Arrays, least: int) -> list[float]:
    """Return the seconds of each call in one turn.

    The first only warms the CPU's caches, and is dropped if it can be.
    """
    times: list[float] = []
    deadline = time.perf_counter() + _TURN_SECONDS
    while (started := time.perf_counter()) < deadline or len(times) < least:
        predict(inputs)
        times.append(time.perf_counter() - started)
    return times[1:] if len(times) > least else times
