"""Train copies of the model on a sample, each for the same steps, with a remedy or without."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.loops.batches import rows_in
from workbench.compat.interfaces import ModelLike
from workbench.compat.keras_private import all_layers
from workbench.questions.debug.evidence import Score, TrainingScore
from workbench.questions.debug.worker.learning.look import Head, predictor_of
from workbench.questions.debug.worker.learning.sample import Sample, inputs_of, labels_of
from workbench.questions.debug.worker.learning.scores import score
from workbench.worker.setup import Setup

_STOPS, _JUDGED_ROWS, _JUDGED_VALUES = 8, 1024, 4_000_000
# A usual momentum would leave BatchNormalization unready for evaluation after so few steps.
_QUICK_AVERAGE = 0.8
# Of a copy of the model; patches go onto the stack.
Change = Callable[[Any, contextlib.ExitStack], object]


@dataclass(frozen=True)
class Remedy:
    words: str = ""  # to follow "with"
    of_model: Change | None = None
    of_data: Callable[[Sample], Sample] | None = None
    gives_logits: tuple[int, bool] | None = None  # an output's place, and what it then gives
    # False if it only stands in for the edit of the source, which must then be run itself.
    is_the_edit: bool = True


@dataclass
class Run:
    model: ModelLike
    judge: Callable[[Sequence[Any]], list[Score]]  # on these batches, as the model is now
    # Each step with a score for each head.
    curve: list[tuple[int, list[Score]]] = field(default_factory=list)
    logs: dict[str, float] = field(default_factory=dict)  # over the last steps

    def last(self, head: int) -> Score:
        return self.curve[-1][1][head]

    def outcome(self, head: int) -> TrainingScore:
        points = [
            (step, value)
            for step, scores in self.curve
            if math.isfinite(value := scores[head].value)
        ]
        return TrainingScore(self.last(head), self.logs, points)


class Trials:
    def __init__(
        self, setup: Setup, sample: Sample, heads: list[Head], most_steps: int, seconds: float
    ) -> None:
        """The first run takes as many steps as fit into `seconds`, and the others as many as that one."""
        self._setup, self.sample, self.heads = setup, sample, heads
        self.steps, self._most_steps, self._seconds = most_steps, most_steps, seconds
        self.run_seconds = 0.0  # of the first, with its tracing
        self._step_seconds = 0.0

    @property
    def are_cut(self) -> bool:
        """Whether the time allows fewer steps than were wanted."""
        return self.steps < self._most_steps

    def lengthen(self, seconds: float) -> bool:
        """Let each later run take up to `seconds`, if that at least doubles its steps or completes them."""
        fixed = self.run_seconds - self.steps * self._step_seconds
        steps = min(self._most_steps, int((seconds - fixed) / self._step_seconds))
        if not self.are_cut or steps < min(2 * self.steps, self._most_steps):
            return False
        self.steps, self.run_seconds = steps, fixed + steps * self._step_seconds
        return True

    def run(self, remedy: Remedy, steps: int | None = None) -> Run:
        began, sample = (
            time.monotonic(),
            remedy.of_data(self.sample) if remedy.of_data else self.sample,
        )
        keras.utils.set_random_seed(0)
        model = self._setup.another_model()
        with contextlib.ExitStack() as stack:
            if remedy.of_model:
                remedy.of_model(model, stack)
            for layer in all_layers(model):
                if isinstance(layer, keras.layers.BatchNormalization):
                    layer.momentum = min(layer.momentum, _QUICK_AVERAGE)
            run = Run(model, self._judge(predictor_of(model), remedy))
            self._train(run, sample, steps)
        self.run_seconds = self.run_seconds or time.monotonic() - began
        return run

    def _train(self, run: Run, sample: Sample, steps: int | None) -> None:
        step = tf.function(run.model.train_step, autograph=False, reduce_retracing=True)
        # A short last batch would cost a second trace.
        whole = [each for each in sample.training if rows_in(each) == rows_in(sample.training[0])]
        batches, done = (
            itertools.cycle(whole if len(whole) > len(sample.training) / 2 else sample.training),
            0,
        )
        run.curve.append((0, run.judge(sample.held_out)))
        if not self.run_seconds:
            self._step_seconds = min(_seconds_of(step, next(batches)) for _ in range(4))
            self.steps, done = max(4, int(min(self.steps, self._seconds / self._step_seconds))), 4
        for stop in sorted(
            {math.ceil((steps or self.steps) * (at + 1) / _STOPS) for at in range(_STOPS)}
        ):
            if stop <= done:
                continue
            run.model.reset_metrics()
            logs = [step(next(batches)) for _ in range(done, stop)]
            run.curve.append((done := stop, run.judge(sample.held_out)))
            run.logs = {
                name: fmean(float(each[name]) for each in logs[-20:])
                for name in logs[-1] or ()
                if np.ndim(logs[-1][name]) == 0
            }

    def _judge(self, predictor: Any, remedy: Remedy) -> Callable[[Sequence[Any]], list[Score]]:
        predict = tf.function(
            lambda x: predictor(x, training=False), autograph=False, reduce_retracing=True
        )

        def judge(batches: Sequence[Any]) -> list[Score]:
            each = max(head.values.size / len(head.values) for head in self.heads)
            wanted = min(_JUDGED_ROWS, _JUDGED_VALUES / each) / rows_in(batches[0])
            batches = batches[:: max(1, round(len(batches) / max(1, wanted)))]
            outputs = [tf.nest.flatten(predict(inputs_of(batch))) for batch in batches]
            labels, scores = [tf.nest.flatten(labels_of(batch)) for batch in batches], []
            for head in self.heads:
                width = head.values.shape[-1] if head.values.ndim > 1 else 1
                given = np.concatenate(
                    [np.reshape(each[head.place], (-1, width)) for each in outputs]
                )
                right = np.concatenate(
                    [
                        np.reshape(each[head.label_place], (-1, head.labels.shape[1]))
                        for each in labels
                    ]
                )
                place, are_logits = remedy.gives_logits or (None, False)
                are_logits = are_logits if place == head.place else head.gives_logits
                scores.append(
                    score(
                        head.task or "values", given, right, are_logits, sum(map(rows_in, batches))
                    )
                )
            return scores

        return judge


def _seconds_of(step: Any, batch: Any) -> float:
    started = time.perf_counter()
    tf.nest.map_structure(np.asarray, step(batch))
    return time.perf_counter() - started
