"""Time one variant, in a process of its own."""

import contextlib
import pickle
import time
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import psutil
import tensorflow as tf

from workbench.compat import optional
from workbench.protocol.job import Job
from workbench.protocol.messages import Turn
from workbench.questions.compress.calls import CallTimes, TimeVariant, VariantLoaded
from workbench.questions.compress.record import SAVED_MODEL, TFLITE
from workbench.questions.compress.worker.evaluator import Evaluator, Predict
from workbench.questions.compress.worker.examples import Arrays, Examples
from workbench.questions.compress.worker.runtimes import in_litert, in_tensorflow
from workbench.questions.compress.worker.setup import same_setup
from workbench.worker.devices import choose_gpus, peak_host_memory

_SECONDS, _LEAST_CALLS = 0.008, 3


@TimeVariant.handler
def time_variant(job: Job[VariantLoaded | CallTimes], call: TimeVariant) -> NoReturn:
    plan, runtime, files = call.plan, call.runtime, call.files
    if runtime == "litert":
        optional.litert()  # a library is no part of a variant's memory
    elif not call.is_whole:
        choose_gpus(job.workload.description.settings)
    examples = Examples.open(plan.folder) if runtime != "litert" else None
    names, rows = pickle.loads((plan.folder / "batch").read_bytes())
    one, many = (
        [np.resize(array, (size, *array.shape[1:])) for array in rows]
        for size in (1, plan.batch_size)
    )
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # resets the process's peak memory
    before, model = psutil.Process().memory_info().rss, None
    if examples is None:
        # An interpreter for each shape, since a change of shape allocates anew.
        single, batched = in_litert(files[TFLITE], names), in_litert(files[TFLITE], names)
    elif call.is_whole:
        model = same_setup(job).model
        single = batched = in_tensorflow(runtime, model, examples)
    else:
        single = batched = _saved(files[SAVED_MODEL])
    single(one)
    batched(many)
    fields: dict[str, Any] = {"memory": max(0, peak_host_memory() - before)}
    if examples and model:
        fields |= Evaluator(model, examples, plan.metric).fields(batched)
    job.pause(VariantLoaded(fields))
    while True:
        latencies, batches = _calls(single, one, _LEAST_CALLS), _calls(batched, many, 1)
        job.pause(CallTimes(latencies, Turn(plan.batch_size * len(batches), sum(batches))))


def _saved(folder: Path) -> Predict:
    loaded = tf.saved_model.load(str(folder))
    return lambda inputs: list(
        map(np.asarray, loaded.serve(*map(tf.convert_to_tensor, inputs)).values())
    )


def _calls(predict: Predict, inputs: Arrays, least: int) -> list[float]:
    """The seconds of each call in one turn.

    The first only warms the CPU's caches, and is dropped if it can be.
    """
    times: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while (started := time.perf_counter()) < deadline or len(times) < least:
        predict(inputs)
        times.append(time.perf_counter() - started)
    return times[1:] if len(times) > least else times
