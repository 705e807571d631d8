"""Train under one seed, and evaluate on the way."""

import math
import time
from typing import Any, NoReturn

import keras

from workbench.capture.stages import Stage
from workbench.compat.keras_private import batches, is_seed, shuffle_by
from workbench.compat.libraries import overrides
from workbench.protocol.job import Job
from workbench.questions.check.calls import (
    CountEpoch,
    EpochSize,
    Evaluation,
    TrainAndEvaluate,
    TrainingPlan,
)
from workbench.questions.check.record import TRAINING_LOSS, Basis, Point
from workbench.questions.check.worker import held_out
from workbench.worker.feed import for_fit, steps_in
from workbench.worker.loop import Controller
from workbench.worker.pipeline import samples
from workbench.worker.setup import Setup
from workbench.worker.strategies.cluster import join
from workbench.worker.validation import in_memory, plain_steps


@CountEpoch.handler
def count_epoch(job: Job[EpochSize], call: CountEpoch) -> EpochSize:
    setup = Setup(job.workload, job.config)
    steps = setup.arguments.get("steps_per_epoch")
    ends = not steps
    setup.apply()
    steps = steps or (
        samples.length(setup.pipeline) if setup.pipeline else steps_in(for_fit(setup.arguments))
    )
    return EpochSize(steps and steps * call.batch_size, ends)


@TrainAndEvaluate.handler
def train_and_evaluate(job: Job[Evaluation], call: TrainAndEvaluate) -> NoReturn:
    # A model that is built here gets the same weights each time.
    setup = Setup(job.workload, job.config, 0, join(job))
    basis: Basis = TRAINING_LOSS
    data, examples = None, call.plan.evaluated
    if job.workload.capabilities.can_evaluate:
        setup.arguments, evaluation, basis = held_out.split(job.workload, setup.arguments)
        data, examples = in_memory(evaluation, examples)
    _reseed(setup, call.seed)
    setup.strategy.seed = None if setup.strategy.seed is None else call.seed + 1
    setup.needs_all_data = True
    trainer = _Trainer(job, setup.apply(), data, basis, examples)
    arguments = setup.feed()
    if data is not None:
        setup.strategy.prepare(batches(arguments).element_spec)
        trainer.report(0, 0.0)
    trainer.loop.run(arguments, trainer.train(call.plan, call.call_examples, call.call_seconds))
    job.wait_until_ended()


def _reseed(setup: Setup, seed: int) -> None:
    """Give each seed its own data order and dropout, the same for the baseline and the candidate."""
    keras.utils.set_random_seed(seed + 1)
    shuffle_by(seed)
    for index, variable in enumerate(setup.model.variables):
        if is_seed(variable):
            variable.assign([1_000 * seed + index + 1, 0])
    numbers = iter(range(1_000, 10**9, 1_000))

    def reseeded(stage: Stage) -> Stage:
        # May be a data split.
        if stage.kind != "shuffle" or stage.arguments["reshuffle_each_iteration"] is False:
            return stage
        return stage.changed(seed=(stage.arguments["seed"] or next(numbers)) + seed + 1)

    if setup.pipeline:
        setup.arguments["x"] = setup.pipeline.rewritten(reseeded)


class _Trainer:
    def __init__(
        self, job: Job[Evaluation], setup: Setup, data: Any, basis: Basis, examples: int
    ) -> None:
        self.job, self.model, self.data, self.basis, self.examples = (
            job,
            setup.model,
            data,
            basis,
            examples,
        )
        self.loop, self.strategy = setup.new_loop(), setup.strategy
        self.trained_before = bool(
            self.model.optimizer and int(self.model.optimizer.iterations.numpy())
        )

    def train(
        self, plan: TrainingPlan, call_examples: int, call_seconds: float
    ) -> Controller[None]:
        seconds, examples, epochs = 0.0, 0, 0
        for stop in plan.stops:
            self.model.reset_metrics()
            last, by_epochs = time.perf_counter(), plan.epochs and stop == plan.stops[-1]
            while (by_epochs or examples < stop) and epochs < (plan.epochs or math.inf):
                traces, first = self.loop.traces, not examples
                epoch_ended = yield
                epochs += epoch_ended
                seconds += (
                    time.perf_counter() - last if traces == self.loop.traces else call_seconds
                )
                examples += 0 if epoch_ended else call_examples
                # The exact count makes a GPU wait, so it is read seldom.
                if first or epoch_ended or examples >= stop:
                    examples = self.loop.mark().examples
                # The first step's loss stands for the start.
                if first and self.basis == TRAINING_LOSS:
                    self.report(0, 0.0)
                last = time.perf_counter()
            self.report(examples, seconds)

    def report(self, examples: int, seconds: float) -> None:
        self.strategy.synchronise()
        logs = {} if self.basis == TRAINING_LOSS else self._evaluate()
        if not examples and "loss" not in logs and self.basis != TRAINING_LOSS:
            self.basis = TRAINING_LOSS
            return
        values = {
            name: float(v)
            for name, v in (logs or self.loop.logs).items()
            if getattr(v, "shape", ()) == ()
        }
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        # A model with several losses and no total is still seen to diverge.
        loss = finite.pop("loss", None) if "loss" in values else 0.0 if finite == values else None
        point = Point(examples=examples, seconds=seconds, loss=loss, metrics=finite)
        lost = self.job.workload.left_behind.get("validation")
        self.loop.before_pause()
        self.job.pause(
            Evaluation(
                point, self.basis, self.examples, "loss" in values, self.trained_before, lost
            )
        )

    def _evaluate(self) -> dict[str, Any]:
        model = self.model
        methods = ("call", "train_step", "test_step", "compute_loss")
        inherited = {name for name in methods if not overrides(model, name)}
        no_loss = (
            model.loss in (None, {})
            and "compute_loss" in inherited
            and "train_step" not in inherited
        )
        # Only its train_step knows its loss.
        if "test_step" in inherited and (no_loss or "call" in inherited):
            return {}
        with plain_steps(model):
            return dict(model.evaluate(self.data, verbose=0, return_dict=True))
