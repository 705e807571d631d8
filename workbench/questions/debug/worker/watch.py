"""Train until the first fault, and name its cause."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean, median
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workbench.capture.describe import optimizers_of
from workbench.capture.loops.step_model import StepModel
from workbench.capture.origins import line_of
from workbench.compat.libraries import weights_of
from workbench.config import changed
from workbench.errors import WorkloadError
from workbench.protocol.job import Job
from workbench.protocol.patch import Patch
from workbench.questions.debug.calls import WatchResult, WatchTraining
from workbench.questions.debug.record import Watched
from workbench.questions.debug.worker import inputs
from workbench.questions.debug.worker.edits import NoEdit, patch_of
from workbench.questions.debug.worker.findings import new_finding
from workbench.questions.debug.worker.inputs import NumberedBatch
from workbench.questions.debug.worker.numbering import numbered
from workbench.questions.debug.worker.replay import StepReplay, unexplained
from workbench.questions.debug.worker.step import StepValues, Taps, WatchedStep, in_order, is_learnt
from workbench.results.finding import Finding
from workbench.worker import explain
from workbench.worker.activations import runs_python
from workbench.worker.editing.model import Edits
from workbench.worker.feed import EMPTY
from workbench.worker.knobs import model_values
from workbench.worker.knobs.precision import precision_of
from workbench.worker.scopes import Scopes
from workbench.worker.setup import Setup

# Steps that loss scaling skips in a row; by then it has halved its scale to below 1.
_MOST_SKIPS = 25
_SCAN_SECONDS = 1.0
_POINTS, _FIRST_STEPS = 500, 10


@WatchTraining.handler
def watch_training(job: Job[float | WatchResult], call: WatchTraining) -> WatchResult:
    # Every single step is inspected, so steps are not fused and run on one device.
    setup = Setup(
        job.workload, changed(job.config, strategy="single", replicas=None, steps_per_execution=1)
    )
    epoch_steps = setup.arguments.get("steps_per_epoch")
    setup.apply().config = job.config
    patch = _clip(setup, call.clip) if call.clip else None
    watcher = _Watcher(job, setup, epoch_steps, call.explains)
    findings = watcher.run(call.budget, call.most_steps)
    has_faulty_step = any(finding.step is not None for finding in findings)
    data = (
        tf.nest.map_structure(_plain, watcher.batch.data)
        if has_faulty_step and watcher.batch
        else None
    )
    rate = model_values(setup.model).get("learning_rate")
    own = (
        optimizers_of(setup.model).values()
        if job.workload.capabilities.offers("learning_rate")
        else ()
    )
    current = [float(optimizer.learning_rate) for optimizer in own]
    learning_rate = rate if isinstance(rate, float) else next(iter(current), None)
    return WatchResult(
        findings, watcher.watched(), data, learning_rate, watcher.step_seconds, patch
    )


def _clip(setup: Setup, norm: float) -> Patch | None:
    """Clip the gradients of each optimizer.

    Return the lines that set the same attributes, if they have a place.
    """
    settings = {}
    for attribute, optimizer in optimizers_of(setup.model).items():
        path = (
            attribute
            if vars(setup.model).get(attribute) is optimizer
            else f"{attribute}.inner_optimizer"
        )
        values: dict[str, float | None] = {
            name: None for name in ("clipnorm", "clipvalue") if getattr(optimizer, name)
        }
        for name, value in (values | {"global_clipnorm": norm}).items():
            setattr(optimizer, name, value)
            settings[f"{path}.{name}"] = value

    def edit(edits: Edits) -> None:
        edits.program.before_fit(
            *(f"{edits.program.model}.{name} = {value}" for name, value in settings.items())
        )
        edits.step_is_stale = True

    try:
        return patch_of(setup, edit)
    except NoEdit:  # the finding names the setting in words
        return None


def _plain(part: Any) -> Any:
    if isinstance(part, tf.SparseTensor):
        part = tf.sparse.to_dense(part)
    return None if part is None else part.numpy()


class _Watcher:
    def __init__(
        self, job: Job[float | WatchResult], setup: Setup, epoch_steps: int | None, explains: bool
    ) -> None:
        self.job, self.setup, self.model = job, setup, setup.model
        self.epoch_steps, self.explains = epoch_steps, explains
        self.taps = Taps(setup.model)
        self.replay = StepReplay(setup, self.taps, Scopes(setup.model))
        self.step = WatchedStep(self.taps)
        self.batch: NumberedBatch | None = None
        # Loss, gradient norm, sum of the weights.
        self.history: list[tuple[float, float, float]] = []
        self.examples = self.epochs = self.skips = 0
        self._initial_weights = 0.0
        self._first_sums: list[dict[int, float]] = []  # of the squares of each variable's gradient
        self.step_seconds = math.inf  # of the quickest
        self._had_gradient: Any = False  # for each variable

    def _batches(self) -> Iterator[NumberedBatch]:
        dataset, steps = numbered(self.setup.arguments), itertools.count()
        wanted = self.setup.workload.description.epochs or 1
        while self.epochs < wanted or self.skips:  # a run of skipped steps is followed to its end
            batch = None
            if isinstance(self.model, StepModel):
                self.model.begin_epoch(self.epochs)
            for rows, data in dataset:
                yield (batch := NumberedBatch(next(steps), data, rows))
                if self.epoch_steps and (batch.step + 1) % self.epoch_steps == 0:
                    self.epochs += 1
                    if self.epochs >= wanted and not self.skips:
                        return
            if batch is None:
                raise WorkloadError(EMPTY)
            self.epochs += not self.epoch_steps

    def run(self, budget: float, most_steps: float) -> list[Finding]:
        batches, deadline, last_report = self._batches(), math.inf, time.monotonic()
        training = False
        try:
            for self.batch in batches:
                training, started = True, time.monotonic()
                outcome = self.step(self.batch.data)
                training, self.step_seconds = (
                    False,
                    min(self.step_seconds, time.monotonic() - started),
                )
                if fault := self._fault(self.batch, outcome, batches):
                    return [fault]
                now = time.monotonic()
                deadline = min(deadline, now + budget)
                if (now > deadline and not self.skips) or len(self.history) >= most_steps:
                    break
                if now - last_report > 0.5:
                    self.job.send(1 - (deadline - now) / budget)
                    last_report = now
        except (WorkloadError, tf.errors.ResourceExhaustedError, MemoryError):
            raise
        except Exception as error:
            if explain.is_internal(error):
                raise
            return [self._error(error, training)]
        return [
            found for found in (self._divergence(True), self._missing(), self._underflow()) if found
        ]

    def _error(self, error: Exception, training: bool) -> Finding:
        origins, config = self.setup.workload.origins, self.setup.config
        found = explain.finding(error, config, origins)
        if not (training and self.batch):
            return replace(
                found, message=f"Reading batch {len(self.history)} failed. {found.message}"
            )
        if "No gradients provided" in str(error) and (missing := self._missing()):
            return replace(missing, details=found.details)
        if isinstance(error, tf.errors.OpError):  # from a running graph, which knows no layer
            try:
                self.taps.run(self.batch.data)
            except Exception as eager:
                if explain.is_internal(eager):
                    raise
                found = replace(explain.finding(eager, config, origins), details=found.details)
        later = f" It comes at batch {self.batch.step}." if self.batch.step > 0 else ""
        return replace(found, step=self.batch.step, message=found.message + later)

    def _fault(
        self, batch: NumberedBatch, outcome: StepValues, later: Iterator[NumberedBatch]
    ) -> Finding | None:
        if not self.history:
            self._initial_weights = sum(
                float(np.abs(value).sum()) for v, value in self.step.before if is_learnt(v)
            )
            # The model was built in this step.
            self._initial_weights = self._initial_weights or outcome.weight_sum
        self.history.append((outcome.loss, outcome.gradient_norm, outcome.weight_sum))
        self.examples += batch.size
        if len(self._first_sums) < _FIRST_STEPS:
            variables = [
                variable
                for gradient, variable in self.taps.tapped.gradients
                if gradient is not None
            ]
            self._first_sums.append(
                dict(zip(map(id, variables), outcome.gradient_sums, strict=False))
            )
        if not runs_python(self.model):  # else the steps may differ in what they train
            self._had_gradient = self._had_gradient | (outcome.gradient_sums != 0)
        scaled = isinstance(self.model.optimizer, keras.optimizers.LossScaleOptimizer)
        bad_gradient = not math.isfinite(outcome.gradient_norm)
        self.skips = self.skips + 1 if scaled and bad_gradient else 0
        accumulates = any(
            getattr(each, "gradient_accumulation_steps", 0)
            for each in optimizers_of(self.model).values()
        )
        broken = not math.isfinite(outcome.loss + outcome.weight_sum) or self.skips >= _MOST_SKIPS
        broken |= bad_gradient and accumulates and not scaled

        if not outcome.finite_inputs and (broken or not self.step.handles_nan):
            return inputs.nan_input(self.setup, batch, math.isfinite(outcome.loss))
        for index, lookup in enumerate(self.taps.tapped.lookups):
            low, high = outcome.ranges[index]
            if low < -1e-6 or high > lookup.most + 1e-6:
                return inputs.out_of_range(
                    self.setup, batch, lookup, (low, high), self._scan(index, low, high, later)
                )
        if not broken:
            return None
        if diverging := self._divergence(False):
            return diverging
        if not self.explains:
            return unexplained(self.setup, batch, "It was not replayed")
        try:
            return self.replay.explain(self.step.before, batch)
        except Exception as error:
            if not runs_python(self.model) or explain.is_internal(error):
                raise
            reason = "The model runs only eagerly, so its operations cannot be replayed"
            return unexplained(self.setup, batch, f"{reason}. {explain.located(error).rstrip('.')}")

    def _scan(
        self, index: int, low: float, high: float, later: Iterator[NumberedBatch]
    ) -> tuple[float, float]:
        """The range over some more batches, so that the remedy holds for them too."""
        deadline, epochs = time.monotonic() + _SCAN_SECONDS, self.epochs
        for batch in later:
            if time.monotonic() > deadline or self.epochs > epochs:
                break
            least, greatest = self.step(batch.data).ranges[index]
            low, high = min(low, least), max(high, greatest)
        self.epochs = epochs
        return low, high

    def _divergence(self, finite: bool) -> Finding | None:
        """Find a loss that grows together with the weights.

        `finite` says whether the last step was still finite.
        """
        finite_steps = [entry for entry in self.history if math.isfinite(entry[0] + entry[2])]
        if not finite_steps or (finite and len(finite_steps) < 8):
            return None
        first, grown = finite_steps[0][0], finite_steps[-1][2] / max(self._initial_weights, 1e-30)
        losses = [entry[0] for entry in finite_steps]
        reached = median(losses[-len(losses) // 4 :]) if finite else max(losses[-3:])
        rose = reached > (3 if finite else 10) * abs(first) + 1
        if not (grown > 3 and rose) and (finite or grown < 100):
            return None
        origins = self.setup.workload.origins
        end = (
            f"in {len(finite_steps)} steps"
            if finite
            else f"and is no longer finite at step {len(self.history) - 1}"
        )
        name = next(
            (type(optimizer).__name__ for optimizer in optimizers_of(self.model).values()),
            "optimizer",
        )
        message = f"Training diverges: the loss goes from {first:.3g} to {reached:.3g} {end}."
        step = None if finite else len(self.history) - 1
        return new_finding(
            "diverging", name, line_of(*origins.compile[-1:], origins.fit), message, step=step
        )

    def _missing(self) -> Finding | None:
        return self.replay.missing_gradients(self.taps.tapped)

    def _underflow(self) -> Finding | None:
        if precision_of(self.model) != "mixed_float16" or not self.batch or runs_python(self.model):
            return None
        variables = [
            variable for gradient, variable in self.taps.tapped.gradients if gradient is not None
        ]
        stuck = [
            variable
            for variable, had_one in zip(variables, self._had_gradient, strict=True)
            if not had_one
        ]
        return self.replay.underflow(self.step.before, self.batch, stuck) if stuck else None

    def watched(self) -> Watched:
        every = math.ceil(len(self.history) / _POINTS) or 1
        steps = sorted({*range(0, len(self.history), every), *range(len(self.history))[-20:]})

        def series(column: int) -> list[tuple[int, float]]:
            return [
                (step, value)
                for step in steps
                if math.isfinite(value := self.history[step][column])
            ]

        counts = {"steps": len(self.history), "examples": self.examples, "epochs": self.epochs}
        return Watched(
            **counts, loss=series(0), gradient_norm=series(1), gradients=self._by_layer()
        )

    def _by_layer(self) -> dict[str, float]:
        """The norm of each layer's gradient, over the first steps."""
        # A later layer is an inner one, and takes the weight from those around it.
        owners = {
            id(weight): layer.name for layer in in_order(self.model) for weight in weights_of(layer)
        }
        sums: dict[str, float] = {}
        for key, name in owners.items():
            if steps := [
                each[key] for each in self._first_sums if math.isfinite(each.get(key, math.nan))
            ]:
                sums[name] = sums.get(name, 0) + fmean(steps)
        return {name: math.sqrt(total) for name, total in sums.items()}
