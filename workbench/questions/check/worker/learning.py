"""The entry point that trains under one seed and evaluates on the way. It pauses after each evaluation."""

import math
import time
from typing import Any

import keras

from workbench.capture.stages import Stage
from workbench.compat.keras_private import batches, is_seed, shuffle_by
from workbench.protocol.messages import Course, Evaluation
from workbench.questions.check.record import Basis, Point
from workbench.questions.check.worker import held_out
from workbench.worker.feed import for_fit, steps_in
from workbench.worker.job import Job, entry
from workbench.worker.knobs.xla import plain_steps
from workbench.worker.loop import Script
from workbench.worker.pipeline import samples
from workbench.worker.setup import Setup
from workbench.worker.strategies.cluster import join


@entry
def epoch_examples(job: Job, batch_size: int) -> tuple[int | None, bool]:
    """About how many examples an epoch has, if that is known or quick to count; and whether the data ends there."""
    setup = Setup(job.workload, job.config)
    steps = setup.arguments.get("steps_per_epoch")
    ends = not steps
    setup.apply()
    steps = steps or (samples.length(setup.pipeline) if setup.pipeline else steps_in(for_fit(setup.arguments)))
    return steps and steps * batch_size, ends


@entry
def main(job: Job, course: Course, seed: int, call_examples: int, call_seconds: float) -> None:
    """`call_seconds` is what a call takes at full speed. It stands in for a call that was traced."""
    setup = Setup(job.workload, job.config, 0, join(job))  # a model that is built here gets the same weights each time
    setup.arguments, evaluation, basis = held_out.split(job.workload, setup.arguments)
    data, examples = held_out.in_memory(evaluation, course.evaluated)
    _reseed(setup, seed)
    setup.strategy.seed = None if setup.strategy.seed is None else seed + 1
    trainer = _Trainer(job, setup.apply(), data, basis, examples)
    arguments = setup.feed()
    setup.strategy.prepare(batches(arguments).element_spec)
    trainer.report(0, 0.0)
    trainer.loop.run(arguments, trainer.train(course, call_examples, call_seconds))


def _reseed(setup: Setup, seed: int) -> None:
    """Other orders and other dropout for each seed, and the same for both sides."""
    keras.utils.set_random_seed(seed + 1)
    shuffle_by(seed)
    for index, variable in enumerate(setup.model.variables):
        if is_seed(variable):
            variable.assign([1_000 * seed + index + 1, 0])
    numbers = iter(range(1_000, 10**9, 1_000))

    def reseeded(stage: Stage) -> Stage:
        if stage.kind != "shuffle" or stage.arguments["reshuffle_each_iteration"] is False:  # that may be a split
            return stage
        return stage.changed(seed=(stage.arguments["seed"] or next(numbers)) + seed + 1)

    if setup.pipeline:
        setup.arguments["x"] = setup.pipeline.rewritten(reseeded)


class _Trainer:
    def __init__(self, job: Job, setup: Setup, data: Any, basis: Basis, examples: int) -> None:
        self.job, self.model, self.data, self.basis, self.examples = job, setup.model, data, basis, examples
        self.loop, self.strategy = setup.loop(), setup.strategy
        self.trained_before = bool(self.model.optimizer and int(self.model.optimizer.iterations.numpy()))

    def train(self, course: Course, call_examples: int, call_seconds: float) -> Script[None]:
        seconds, examples, epochs = 0.0, 0, 0
        for stop in course.stops:
            self.model.reset_metrics()
            last, by_epochs = time.perf_counter(), course.epochs and stop == course.stops[-1]
            while (by_epochs or examples < stop) and epochs < (course.epochs or math.inf):
                traces, first = self.loop.traces, not examples
                epoch_ended = yield
                epochs += epoch_ended
                seconds += time.perf_counter() - last if traces == self.loop.traces else call_seconds
                examples += 0 if epoch_ended else call_examples
                if first or epoch_ended or examples >= stop:  # the exact count makes a GPU wait, so it is read seldom
                    examples = self.loop.mark().examples
                if first and self.basis == "the training loss":  # the first step's loss stands for the start
                    self.report(0, 0.0)
                last = time.perf_counter()
            self.report(examples, seconds)

    def report(self, examples: int, seconds: float) -> None:
        self.strategy.synchronise()
        logs = {} if self.basis == "the training loss" else self._evaluate()
        if not examples and "loss" not in logs and self.basis != "the training loss":
            self.basis = "the training loss"
            return
        values = {name: float(v) for name, v in (logs or self.loop.logs).items() if getattr(v, "shape", ()) == ()}
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        # A model with several losses and no total is still seen to diverge.
        loss = finite.pop("loss", None) if "loss" in values else 0.0 if finite == values else None
        point = Point(examples=examples, seconds=seconds, loss=loss, metrics=finite)
        lost = self.job.workload.left_behind.get("validation")
        self.loop.before_pause()
        self.job.pause(Evaluation(point, self.basis, self.examples, "loss" in values, self.trained_before, lost))

    def _evaluate(self) -> dict[str, Any]:
        model = self.model
        inherited = {
            name
            for name in ("call", "test_step", "compute_loss")
            if getattr(type(model), name) is getattr(keras.Model, name)
        }
        no_loss = (
            model.loss is None and "compute_loss" in inherited and type(model).train_step is not keras.Model.train_step
        )
        if "test_step" in inherited and (no_loss or "call" in inherited):  # only its train_step knows its loss
            return {}
        with plain_steps(model):
            return dict(model.evaluate(self.data, verbose=0, return_dict=True))
