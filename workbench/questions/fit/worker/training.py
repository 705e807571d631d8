"""The loop of a real training.

Every task of a cluster runs this loop. After each stretch of steps the tasks synchronise, and the
chief decides what comes next. Only the chief validates, runs the callbacks and writes checkpoints.
"""

import contextlib
import dataclasses
import math
import random
import sys
import time
from typing import Any

import numpy as np

from workbench.capture import summaries
from workbench.capture.describe import optimizers_of
from workbench.capture.live import restore_schedule
from workbench.capture.state import State, listed, make_variables, non_finite_weights, variables_of
from workbench.compat import keras_private
from workbench.errors import WorkloadError
from workbench.protocol.job import Job
from workbench.questions.fit.calls import STORED_CALLBACKS, FitPlan, FitProgress, FitResult, Train
from workbench.questions.fit.worker.callbacks import Callbacks, ForwardedOutput
from workbench.questions.fit.worker.checkpoint_manager import (
    CheckpointManager,
    Position,
    TrainingState,
)
from workbench.questions.fit.worker.last_finite import LastFinite
from workbench.questions.fit.worker.setup import FitSetup
from workbench.questions.fit.worker.shared import SharedState
from workbench.questions.fit.worker.stream import Stream
from workbench.worker.feed import EMPTY, batch_size_of, rescaled_steps
from workbench.worker.pipeline.seeding import mixed
from workbench.worker.strategies.cluster import join
from workbench.worker.validation import Validation

_STRETCH_SECONDS = 0.25


@Train.handler
def train(job: Job[FitProgress | FitResult], call: Train) -> FitResult:
    cluster = join(job, call.plan.hosts)
    sys.stdout = ForwardedOutput(lambda text: job.send(FitProgress(printed=text)))
    setup = FitSetup(job.workload, job.config, cluster, call.plan.callbacks == STORED_CALLBACKS)
    try:
        result = _Fit(job, setup, call.plan).run()
    finally:
        if not job.is_follower:
            summaries.flush()
            job.files.publish()
    setup.strategy.agree("done")  # no task leaves while another needs it
    if cluster and not job.is_follower and not cluster.is_local:
        cluster.rendezvous.dismiss()
    return result


class _Fit:
    def __init__(self, job: Job[FitProgress | FitResult], setup: FitSetup, plan: FitPlan) -> None:
        self.job, self.setup, self.plan, self.model, self.strategy = (
            job,
            setup,
            plan,
            setup.model,
            setup.strategy,
        )
        self.leads, self.schedule = setup.strategy.leads, restore_schedule(job.workload)
        own_steps, own_size = setup.arguments.get("steps_per_epoch"), batch_size_of(setup.arguments)
        own_optimizers = optimizers_of(self.model)
        setup.apply()
        self.shared = SharedState(setup, own_optimizers, own_size)
        self.validation_data = setup.validation() if self.leads else None
        self.batch_size = batch_size_of(setup.unrewritten().arguments)
        # If the Config changes the batch size, an epoch keeps its number of examples.
        self.steps_per_epoch = own_steps and rescaled_steps(
            own_steps, own_size or 1, self.batch_size or 1
        )
        self.checkpoints = (
            CheckpointManager(plan, setup, self._warn) if plan.checkpoint and self.leads else None
        )
        self.steps = self.unsaved_steps = 0
        self.calls, self.last_report, self.logs = 1, 0.0, dict[str, Any]()
        self.epoch_seconds: list[float] = []
        self.interrupted = self.diverged = False

    def run(self) -> FitResult:
        model, plan = self.model, self.plan
        resumed_at = self._start()
        position = self.saved.position
        while position.epoch < plan.epochs and not (
            position.stopped or self.interrupted or self.diverged
        ):
            self._epoch()
        for optimizer in optimizers_of(model).values() if not self.interrupted else ():
            if optimizer.built:
                optimizer.finalize_variable_values(keras_private.optimized_variables(optimizer))
        self.callbacks.hooks.on_train_end(
            {name: values[-1] for name, values in self.saved.history.items()}
        )
        state = self._final_state() if self.leads else None
        if self.checkpoints and state:
            self.checkpoints.note_result(state, len(self.saved.epochs))
        fields = {
            "history": self.saved.history,
            "epochs": self.saved.epochs,
            "epoch_seconds": self.epoch_seconds,
            "steps_per_epoch": self.steps_per_epoch or self.stream.length,
            "resumed_at": resumed_at,
            "checkpoints": self.checkpoints and self.checkpoints.cost(),
            "staleness": self.strategy.staleness(),
            "bytes_per_step": self.strategy.bytes_per_step(),
            "stopped_early": position.stopped and not self.diverged,
            "diverged": self.diverged,
        }
        changes = self.shared.for_the_kernel(self._warn, self.diverged) if self.leads else []
        return FitResult(fields, self.setup.readback, state, changes, self.interrupted)

    def _final_state(self) -> State | None:
        """None if the model is to stay as it was."""
        spoilt, kept = non_finite_weights(self.model), self.last_finite
        if not (spoilt or self.diverged):
            return kept.current()
        self.diverged = True
        if spoilt:
            outcome = (
                f"The model has its last finite, usable weights, from {kept.place}"
                if kept.state
                else "The model is as it was"
            )
            problem = (
                f"The weights {listed(spoilt)} turned to NaN or infinity, so the training ended."
                f" {outcome}."
            )
        else:
            problem = (
                "The weights turned to NaN or infinity, so the training ended. A callback restored"
                " earlier ones."
            )
        self._warn(f"{problem} Run debug to find the cause.")
        return kept.state if spoilt else kept.current()

    def _start(self) -> tuple[int, int] | None:
        """Resume from a checkpoint if there is one, and return its epoch and step."""
        model, found = (
            self.model,
            self.checkpoints and self.checkpoints.saved_state(self.batch_size),
        )
        first_epoch = self.schedule.get("initial_epoch", 0)
        self.saved = found or TrainingState(Position(self._seed(), first_epoch), self.batch_size)
        self._agree_on_position()
        position = self.saved.position
        self.stream = Stream(self.setup, position.seed, self.shared)
        self.spec = self.stream.spec()
        own_spec = (
            self.setup.unrewritten().quick_batches().element_spec
            if self.setup.before_rewrites
            else self.spec
        )
        self.last_finite = LastFinite(model, own_spec, with_rates=not self.job.config.learning_rate)
        self.strategy.prepare(self.spec)
        if not self.strategy.in_processes and (found or self.strategy.replicas > 1):
            make_variables(model, self.spec)
        lived_through = self.strategy.agree(
            self.checkpoints.begin(self.saved) if self.checkpoints else 0
        )
        self.strategy.share(
            [variable for part in variables_of(model).values() for variable in part]
        )
        if not self.leads:
            model.reset_metrics()  # the chief holds the sums so far
        self.stream.replay(
            range(first_epoch + lived_through, position.epoch), is_first=not lived_through
        )
        self.stream.open(position.passes)
        if self.stream.is_endless and not self.steps_per_epoch:
            raise WorkloadError(
                "The data repeats for ever, so an epoch has no end. Give Workbench a"
                " steps_per_epoch."
            )
        self.stream_is_open = True  # at the pass of `position`

        given = self.setup.callbacks if self.leads else []
        self.callbacks = Callbacks(
            given, model, self.plan.epochs, self.steps_per_epoch or self.stream.length
        )
        self.has_callbacks, self.has_batch_hooks = self.strategy.agree(
            (bool(given), self.callbacks.watch_batches)
        )
        self.run_users_code = self.strategy.agree(self.callbacks.run_users_code)
        self.act_on_batches = self.strategy.agree(self.callbacks.act_on_batches)
        self.validation = self.validation_data and Validation(
            self.validation_data, self.schedule, position.seed
        )
        model.stop_training = False
        model.make_train_function()
        with self._callbacks_acting():
            self.callbacks.begin(is_resumed=bool(found))
            self.callbacks.restore(self.saved.callbacks or [])
            self.shared.resume(self.saved.shared)
        epoch = position.epoch if found else keras_private.restored_epoch(model) or position.epoch
        position.epoch = self.strategy.agree(epoch)
        return (position.epoch, position.step) if found else None

    def _callbacks_acting(self, on_batch: bool = False) -> contextlib.AbstractContextManager[None]:
        """Keras's own callbacks change only the weights and the optimizer, which are shared at each epoch's start."""
        if self.run_users_code and (self.act_on_batches or not on_batch):
            return self.shared.passed_on(every_step=on_batch)
        return contextlib.nullcontext()

    def _seed(self) -> int:
        """Derived from the user's seeds, if any, and from the updates so far, so that a second fit shuffles anew."""
        stages = self.setup.pipeline.walk() if self.setup.pipeline else ()
        own = [
            self.job.workload.description.settings.seed,
            *(stage.arguments.get("seed") for stage in stages),
        ]
        if all(seed is None for seed in own):
            return random.SystemRandom().randrange(2**30)
        updates = [
            int(optimizer.iterations.numpy()) for optimizer in optimizers_of(self.model).values()
        ]
        return mixed([seed for seed in own if seed is not None], updates)

    def _agree_on_position(self) -> None:
        vars(self.saved.position).update(
            self.strategy.agree(dataclasses.asdict(self.saved.position))
        )

    def _epoch(self) -> None:
        model, position, hooks = self.model, self.saved.position, self.callbacks.hooks
        if not position.step:
            model.reset_metrics()
        with self._callbacks_acting():
            hooks.on_epoch_begin(position.epoch)
        if self.has_callbacks:  # the chief's callbacks may have changed any variable
            variables = variables_of(model)
            self.strategy.share([*variables["model"], *variables["optimizer"]])
        started = time.perf_counter()
        self.stream.call_hook("on_epoch_begin", position.epoch)
        self._steps_of_epoch()
        self.strategy.merge()
        if self.interrupted:
            self._save()
            return
        self.stream.call_hook("on_epoch_end", position.epoch)
        self.epoch_seconds.append(time.perf_counter() - started)
        with self._callbacks_acting():
            logs = self.callbacks.end_epoch(position.epoch, self._epoch_logs())
        self.saved.epochs.append(position.epoch)
        self.saved.history.update(
            {name: [*self.saved.history.get(name, []), _plain(v)] for name, v in logs.items()}
        )
        shown = " - ".join(
            f"{name}: {v[-1]:.4g}"
            for name, v in self.saved.history.items()
            if isinstance(v[-1], float)
        )
        line = (
            f"Epoch {position.epoch + 1}/{self.plan.epochs} - {self.epoch_seconds[-1]:.1f} s -"
            f" {shown}"
        )
        position.epoch, position.step, position.stopped = (
            position.epoch + 1,
            0,
            bool(model.stop_training),
        )
        self._agree_on_position()
        self.diverged = self.strategy.agree(not self._save())
        ends = {"training": _plain(logs.get("loss")), "validation": _plain(logs.get("val_loss"))}
        losses = tuple(
            (name, position.epoch, loss) for name, loss in ends.items() if isinstance(loss, float)
        )
        self.job.send(FitProgress(printed=line, losses=losses))

    def _epoch_logs(self) -> dict[str, Any]:
        if not self.leads:
            return {}
        totals = self.model.get_metrics_result() if self.model.metrics else {}
        # As in Keras: if a custom step returns other names than those of its metrics, its own logs
        # are used.
        reported = totals if totals.keys() == self.logs.keys() or not self.logs else self.logs
        logs = {name: _plain(value) for name, value in reported.items()}
        if self.validation:
            self._report("validating", always=True)
            logs |= self.validation.logs(
                self.model, self.saved.position.epoch, self.callbacks.hooks
            )
        return logs

    def _steps_of_epoch(self) -> None:
        position, stream, fused = self.saved.position, self.stream, self.model.steps_per_execution
        while not self.steps_per_epoch or position.step < self.steps_per_epoch:
            if not self.stream_is_open:
                stream.open(position.passes)
                self.stream_is_open = True
            if stream.iterator is None:
                stream.start(position.batch, lambda: self._report("finding its place in the data"))
            known = [self.steps_per_epoch - position.step] if self.steps_per_epoch else []
            known += [stream.length - position.batch] if stream.length else []
            if not (
                calls := self._agree_on_calls(math.ceil(min(known) / fused) if known else None)
            ):
                return
            ended = not self._train_calls(calls)
            if ended and not position.batch:
                raise WorkloadError(EMPTY)
            if ended or position.batch >= (stream.length or math.inf):
                # A cache is kept only once its end has been read.
                stream.iterator.get_next_as_optional()
                position.passes, position.batch, self.stream_is_open = position.passes + 1, 0, False
                if position.step:
                    return

    def _agree_on_calls(self, calls_left: int | None) -> int:
        """The calls of the train function to make before the tasks next synchronise. 0 ends the epoch here."""
        decision: dict[str, Any] = {}
        if self.leads:
            calls = min(1 if self.has_batch_hooks else self.calls, calls_left or self.calls)
            save = bool(self.checkpoints and self.checkpoints.is_due(self.unsaved_steps))
            if every := self.checkpoints and self.plan.checkpoint_every:
                steps_to_save = every if save else every - self.unsaved_steps
                calls = min(calls, math.ceil(steps_to_save / self.model.steps_per_execution))
            decision = {"calls": 0 if self.model.stop_training else calls, "save": save}
            # Before an epoch's first step, its callbacks may have set a learning rate that no step
            # has tried.
            decision["copy"] = bool(self.saved.position.step) and self.last_finite.is_due
            decision["interrupted"] = self._report("training") and self.plan.stop_file.exists()
        if (decision := self.strategy.agree(decision))["interrupted"]:
            self.interrupted = True
            return 0
        if decision["save"]:
            self.strategy.merge()
            self._save()
        elif decision["copy"]:
            # By the clock, so without a merge, which would make the result depend on it.
            self.strategy.synchronise()
            self._save(to_disk=False)
        return int(decision["calls"])

    def _train_calls(self, calls: int) -> bool:
        """Call the train function so many times. False if the data ended."""
        position, fused, started = (
            self.saved.position,
            self.model.steps_per_execution,
            time.perf_counter(),
        )
        train, iterator, hooks = (
            keras_private.train_function(self.model),
            self.stream.iterator,
            self.callbacks.hooks,
        )
        for _ in range(calls):
            if self.has_batch_hooks:
                with self._callbacks_acting(on_batch=True):
                    hooks.on_train_batch_begin(position.step)
            try:
                self.logs = train(iterator)
            except StopIteration:
                return False
            position.step, position.batch = position.step + fused, position.batch + fused
            self.steps, self.unsaved_steps = self.steps + fused, self.unsaved_steps + fused
            if self.has_batch_hooks:
                with self._callbacks_acting(on_batch=True):
                    hooks.on_train_batch_end(position.step - 1, self.logs)
        call_seconds = (time.perf_counter() - started) / calls
        self.calls = max(1, min(4 * self.calls, int(_STRETCH_SECONDS / call_seconds)))
        return True

    def _save(self, to_disk: bool = True) -> bool:
        """Keep the state in memory and in a checkpoint, unless it is not finite.

        Returns whether it is.
        """
        position = self.saved.position
        place = (
            f"step {position.step} of epoch {position.epoch + 1}"
            if position.step
            else f"the end of epoch {position.epoch}"
        )
        is_finite = not self.leads or self.last_finite.keep(self.logs, place)
        self.unsaved_steps = 0 if to_disk else self.unsaved_steps
        if self.checkpoints and to_disk and is_finite:
            self.saved.callbacks, self.saved.shared = None, self.shared.for_checkpoint()
            if self.checkpoints.save(self.saved):
                self.job.send(FitProgress(saved=True))
        if self.leads:
            summaries.flush()
            self.job.files.publish()  # what the callbacks have written so far
        return is_finite

    def _report(self, activity: str, always: bool = False) -> bool:
        """Send the progress, unless it was sent a moment ago. Return whether it was sent."""
        if not always and time.monotonic() - self.last_report < _STRETCH_SECONDS / 2:
            return False
        self.last_report, position = time.monotonic(), self.saved.position
        length = self.steps_per_epoch or self.stream.length
        epochs = position.epoch + min(1, position.step / length if length else 0)
        loss = float(self.logs["loss"]) if np.shape(self.logs.get("loss", [])) == () else None
        text = f"{activity}, epoch {position.epoch + 1} of {self.plan.epochs}"
        text += "" if loss is None else f", loss {loss:.4g}"
        losses = (
            (("training", epochs, loss),) if loss is not None and length and position.step else ()
        )
        self.job.send(
            FitProgress(
                text, epochs / max(1, self.plan.epochs), steps=self.steps or None, losses=losses
            )
        )
        return True

    def _warn(self, warning: str) -> None:
        self.job.send(FitProgress(warning=warning))


def _plain(value: Any) -> Any:
    array = np.asarray(value)
    return array.astype(float).tolist() if array.dtype.kind in "fiubV" else str(value)
