"""Train for real in workers, and start them again from the last checkpoint when one is lost."""

import contextlib
import dataclasses
import math
import os
import signal
import threading
import uuid
from collections.abc import Iterator
from typing import Any

from workbench.config import Config, changed
from workbench.config.replication import IN_PROCESSES
from workbench.config.values import count, optional, read_argument
from workbench.errors import BadValueError
from workbench.measure.arguments import TIMEOUT, in_launched_cluster, read_options
from workbench.measure.client import RunFailed
from workbench.measure.cluster import FOR_THE_CHIEF, follow, hosts_for
from workbench.measure.context import RunContext
from workbench.measure.options import OnProgress, Progress, RunOptions, WorkloadInfo
from workbench.protocol.hosts import Hosts
from workbench.protocol.messages import Failure
from workbench.questions.fit.calls import FitPlan, FitProgress, FitResult, Train
from workbench.questions.fit.record import Training
from workbench.results.files import writable_folder

FIT_EPOCHS = 3  # if the user's own fit gives no number
_MOST_RESTARTS = 3  # in a row, without a new checkpoint


def plan_fit(
    workload: WorkloadInfo,
    config: Config | None,
    epochs: int | None,
    checkpoint: str | os.PathLike[str] | None,
    checkpoint_every: int | None = None,
    timeout: float = TIMEOUT,
    join_timeout: float | None = None,
) -> tuple[RunOptions, FitPlan]:
    """Check the arguments.

    `Session.fit` makes the Task, since it also writes to the user's model.
    """
    workload.capabilities.require("fit")
    options = read_options(workload, config, timeout)
    if options.config.initializer:
        raise BadValueError(
            "fit does not take initializer, which would discard the weights. Set it in your model."
        )
    if checkpoint_every is not None and checkpoint is None:
        raise BadValueError("checkpoint_every needs a folder to write to. Name one in checkpoint.")
    options = options if join_timeout is None else in_launched_cluster(options, join_timeout)
    if options.hosts and options.config.strategy not in IN_PROCESSES:
        if options.config.strategy:
            raise BadValueError(
                "The environment names a cluster, and every task would train"
                f" {options.config.strategy} by itself. Choose one of {', '.join(IN_PROCESSES)}, or"
                " start one task without TF_CONFIG."
            )
        options = dataclasses.replace(
            options, config=changed(options.config, strategy=options.hosts.strategy)
        )
    plan = FitPlan(
        epochs=(
            (workload.epochs or FIT_EPOCHS)
            if epochs is None
            else read_argument("epochs", count, epochs)
        ),
        checkpoint=(
            None
            if checkpoint is None
            else writable_folder(checkpoint, "Checkpoints", "checkpoint folder")
        ),
        checkpoint_every=optional("checkpoint_every", count, checkpoint_every),
        callbacks="callbacks",
        stop_file=workload.folder / f"stop-{uuid.uuid4().hex}",
        hosts=hosts_for(options, options.config),
    )
    return options, plan


def fit(
    options: RunOptions, on_progress: OnProgress, plan: FitPlan
) -> tuple[Training, FitResult | None]:
    """A first interrupt, or a cancel, ends the training at its next step and keeps it.

    A second ends the workers.
    """
    stop_requested = options.limits.cancel
    limits = dataclasses.replace(options.limits, cancel=threading.Event())
    context = RunContext(dataclasses.replace(options, limits=limits), on_progress)
    trainer = _Trainer(context, plan, on_progress)
    with context.running(), trainer.stopping_gracefully(stop_requested):
        trainer.run()
    fields: dict[str, Any] = {"restarts": trainer.restarts, "worked_for_chief": trainer.is_follower}
    if result := trainer.result:
        readback = result.readback
        context.warnings += [*readback.cautions, *readback.without_effect()]
        history = {
            name: list(map(_finite, values)) for name, values in result.fields["history"].items()
        }
        fields |= result.fields | {
            "ignored": readback.ignored,
            "emulated": readback.provenance == "emulated",
        }
        fields["history"] = history
        if None in history.get("loss", ()) and not fields["diverged"]:
            context.warnings.append(
                "The loss was not finite in some epochs. Run debug to find the cause."
            )
        if result.interrupted:
            context.failure = Failure(
                "cancelled", "Stopped before its last epoch. The model keeps what it learnt."
            )
    elif context.status == "cancelled":
        context.failure = Failure(
            "cancelled", "Stopped before it finished. The model is as it was."
        )
    return Training(**context.answer(), **fields), result


def _finite(value: object) -> float | None:
    return value if isinstance(value, float) and math.isfinite(value) else None


class _Trainer:
    def __init__(self, context: RunContext, plan: FitPlan, on_progress: OnProgress) -> None:
        self.context, self.plan, self.on_progress = context, plan, on_progress
        self.result: FitResult | None = None
        self.restarts = self.failures_in_a_row = 0
        # It stays True through a restart, so that a stop then keeps the checkpoint's weights.
        self.is_training = False
        self.is_follower = False
        self.activity = "training"

    @contextlib.contextmanager
    def stopping_gracefully(self, stop_requested: threading.Event) -> Iterator[None]:
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(0.05):
                if stop_requested.is_set():
                    (
                        self.plan.stop_file.touch()
                        if self.is_training
                        else self.context.options.limits.cancel.set()
                    )

        def on_interrupt(*_: object) -> None:
            if stop_requested.is_set():
                raise KeyboardInterrupt
            stop_requested.set()

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                stack.callback(
                    signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, on_interrupt)
                )
            watcher = threading.Thread(target=watch, daemon=True)
            watcher.start()
            stack.callback(self.plan.stop_file.unlink, missing_ok=True)
            stack.callback(watcher.join)
            stack.callback(ended.set)
            yield

    def run(self) -> None:
        hosts = self.plan.hosts
        while failure := (self._follow(hosts) if hosts and hosts.rank else self._lead()):
            self.failures_in_a_row += 1
            if not failure.lost or self.failures_in_a_row > _MOST_RESTARTS:
                raise RunFailed(failure)
            if not self.plan.checkpoint:
                remedy = "With a checkpoint folder, fit goes on after such a loss."
                raise RunFailed(failure.with_message(f"{failure.message} {remedy}"))
            self.restarts += 1
            first_sentence = failure.message.partition(". ")[0]
            self.context.warnings.append(f"{first_sentence}. It resumed from the last checkpoint.")

    def _follow(self, hosts: Hosts) -> Failure | None:
        self.context.report_progress("working for the chief")
        self.context.notes.append(FOR_THE_CHIEF)
        self.is_follower = True
        # Only the chief counts them; once it gives up, joining times out.
        self.failures_in_a_row = 0
        return (
            follow(self.context, Train(self.plan), self.context.options.config)
            if hosts.takes_part
            else None
        )

    def _lead(self) -> Failure | None:
        self.context.report_progress("starting")
        client = self.context.start(Train(self.plan))
        try:
            while isinstance(message := client.receive(), FitProgress):
                # From here on, validation and callbacks may take as long as they like.
                if message.steps:
                    self.is_training, client.limits = (
                        True,
                        dataclasses.replace(client.limits, timeout=None),
                    )
                self._show(message)
        except RunFailed as failed:
            return failed.failure
        self.result = message
        return None

    def _show(self, message: FitProgress) -> None:
        if message.saved:
            self.failures_in_a_row = 0
        if message.warning:
            self.context.warnings.append(message.warning)
        if message.activity:
            self.activity, self.context.done = message.activity, message.done
        if message.activity or message.printed:
            self.on_progress(
                Progress(
                    self.activity, self.context.done, printed=message.printed, losses=message.losses
                )
            )
