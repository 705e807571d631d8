"""Batches of many shapes, for each of which XLA compiles the step again."""

import time
from collections.abc import Iterator

import tensorflow as tf

from workbench.capture.building import build
from workbench.capture.stages import Stage
from workbench.protocol.remedies import TimedKnobs
from workbench.protocol.rules import Hypothesis, hypothesis, in_brackets
from workbench.questions.diagnose.worker.inspection import DataSettings
from workbench.results.finding_kinds import FindingKind
from workbench.worker.feed import data_source

RECOMPILING = FindingKind("recompiling", "repeated compiling", "warning")
_MOST_BATCHES = 64
_SECONDS = 1.5


@DataSettings.rule(order=10)
def recompiling(settings: DataSettings) -> Iterator[Hypothesis]:
    if not settings.xla:
        return
    setup = settings.setup
    shapes = []
    deadline = time.perf_counter() + _SECONDS
    for batch in setup.quick_batches().take(_MOST_BATCHES):
        parts = tf.nest.flatten(batch, expand_composites=True)
        shapes.append(str([getattr(part, "shape", None) for part in parts]))
        if len(shapes) >= 8 and time.perf_counter() > deadline:
            break
    distinct = len(set(shapes))
    if distinct < max(4, len(shapes) / 8):
        return
    if setup.pipeline:
        stage = next(filter(_has_free_length, setup.pipeline.chain()), setup.pipeline)
        name = stage.label
        where = stage.location
    else:
        name, _, where = data_source(setup.arguments["x"], setup.workload.origins)
    message = (
        f"XLA compiles the step again for each new shape, and {len(shapes)} batches from"
        f" `{name}`{in_brackets(where)} came in {distinct} shapes. Until it has seen them all, that"
        " is most of the time. Turn XLA off, or pad to a few fixed lengths."
    )
    remedy = TimedKnobs([{"xla": False}], at_any_speed=True)
    yield hypothesis(RECOMPILING, name, where, message, remedy)


def _has_free_length(stage: Stage) -> bool:
    specs = tf.nest.flatten(build(stage).element_spec)
    shapes = [spec.shape for spec in specs if isinstance(spec, tf.TensorSpec)]
    return any(shape.rank != 0 and not shape[1:].is_fully_defined() for shape in shapes)
