"""Each question with its arguments checked, ready to run at once or in the panel's thread."""

import dataclasses
import functools
import os
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from workbench.config import Config, changed
from workbench.config.replication import IN_PROCESSES, MOST_LOCAL_REPLICAS, in_one_process, replication
from workbench.config.values import (
    count,
    device,
    duration,
    memory_size,
    optional,
    positive,
    read_argument,
)
from workbench.measure.cluster import find_hosts, hosts_for, is_launched
from workbench.measure.options import OnProgress, Question, Subject
from workbench.measure.spare import prepare_spare
from workbench.protocol.messages import FitPlan
from workbench.questions.capacity.record import Capacity
from workbench.questions.capacity.run import capacity
from workbench.questions.check.record import Check
from workbench.questions.check.run import check
from workbench.questions.code.record import Code
from workbench.questions.code.run import code
from workbench.questions.compare.run import compare
from workbench.questions.compress.record import Compression
from workbench.questions.compress.run import Wishes, compress
from workbench.questions.debug.run import debug
from workbench.questions.diagnose.record import Diagnosis, Split
from workbench.questions.diagnose.run import diagnose
from workbench.questions.placement.record import Placement
from workbench.questions.placement.run import placement
from workbench.questions.profile.record import Profile
from workbench.questions.profile.run import profile
from workbench.questions.scale.record import Scaling
from workbench.questions.scale.run import Experiment, scale
from workbench.questions.tune.record import Tuning
from workbench.questions.tune.run import tune
from workbench.questions.tune.space import read_knobs
from workbench.results.files import writable_folder
from workbench.results.trial import Comparison
from workbench.runner import memory
from workbench.runner.process import Limits

TIMEOUT = 300.0
TUNE_BUDGET, CHECK_BUDGET, DEBUG_BUDGET = 120.0, 60.0, 20.0
SEEDS = 3
FIT_EPOCHS = 3  # where the user names none
LOGDIR = "logs/"

R = TypeVar("R", covariant=True)
Size = int | str | None


@dataclass(frozen=True)
class Task(Generic[R]):
    question: Question
    work: Callable[[Question, OnProgress], R]


class Tasks:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.devices = ["CPU:0", *(f"GPU:{index}" for index in range(len(subject.machine.gpus)))]

    def question(self, config: Config | None = None, max_memory: Size = None, timeout: float = TIMEOUT) -> Question:
        limit = optional("max_memory", memory_size, max_memory)
        limits = Limits(read_argument("timeout", duration, timeout), limit, not self.subject.machine.gpus)
        return Question(self.subject, limits, Config() if config is None else self._checked(config))

    def compare(
        self,
        configs: Sequence[Config],
        effort: float = 1,
        max_memory: Size = None,
        timeout: float = TIMEOUT,
        join_timeout: float | None = None,
    ) -> Task[Comparison]:
        """With a `join_timeout`, it joins the cluster that the environment names."""
        question = dataclasses.replace(
            self.question(None, max_memory, timeout),
            configs=[self._checked(config) for config in configs],
            effort=read_argument("effort", positive, effort),
        )
        return Task(question if join_timeout is None else self._joined(question, join_timeout), compare)

    @staticmethod
    def against(task: Task[Comparison], old: Subject) -> Task[Comparison]:
        if old.snapshot == task.question.subject.snapshot:
            raise ValueError("against is this very Workbench. Make another one of the old code.")
        question = dataclasses.replace(task.question, against=old, configs=task.question.configs or [Config()])
        return Task(question, task.work)

    def _joined(self, question: Question, join_timeout: float) -> Question:
        seconds = read_argument("join_timeout", duration, join_timeout)
        question = dataclasses.replace(question, hosts=find_hosts(question, seconds))
        for config in (question.baseline, *question.configs):
            hosts = hosts_for(question, config)
            self._check_replicas(config, hosts.workers if hosts else None)
        if question.hosts:  # the wait for the others has a limit of its own
            limits = dataclasses.replace(question.limits, timeout=(question.limits.timeout or 0) + seconds)
            return dataclasses.replace(question, limits=limits)
        return question

    def _of_one_process(self, config: Config | None, max_memory: Size = None, timeout: float = TIMEOUT) -> Question:
        """For the questions that look inside a step, which is the same in every task of a cluster."""
        question = self.question(config, max_memory, timeout)
        if (alone := in_one_process(question.baseline)) == question.baseline:
            return question
        note = f"It ran on one device and not under {question.baseline.strategy}, whose exchange `scale` examines."
        return dataclasses.replace(question, baseline=alone, notes=[note])

    def spare(self) -> Task[None]:
        return Task(self.question(), prepare_spare)

    def diagnose(self, config: Config | None, timeout: float = TIMEOUT) -> Task[Diagnosis]:
        return Task(self._of_one_process(config, timeout=timeout), diagnose)

    def profile(
        self, config: Config | None, logdir: str | os.PathLike[str] = LOGDIR, timeout: float = TIMEOUT
    ) -> Task[Profile]:
        question = self._of_one_process(config, timeout=timeout)
        return Task(question, functools.partial(profile, logdir=writable_folder(logdir, "The trace", "logdir")))

    def tune(self, budget: object, max_memory: Size, knobs: object, split: Split | None) -> Task[Tuning]:
        seconds, read = read_argument("budget", duration, budget), read_knobs(knobs)
        for name, values in read.items():
            for value in values or ():
                self._checked(Config(**{name: value}))
        return Task(self.question(None, max_memory), functools.partial(tune, budget=seconds, knobs=read, split=split))

    def check(
        self,
        config: Config,
        seeds: int = SEEDS,
        budget: object = CHECK_BUDGET,
        epochs: float | None = None,
        timeout: float = TIMEOUT,
    ) -> Task[Check]:
        if (seeds := read_argument("seeds", count, seeds)) < 2:
            raise ValueError("seeds must be 2 or more, since their spread sets the tolerance, but got 1.")
        epochs = optional("epochs", positive, epochs)
        work = functools.partial(check, seeds=seeds, budget=read_argument("budget", duration, budget), epochs=epochs)
        return Task(self.question(self._checked(config), timeout=timeout), work)

    def code(self, config: Config) -> Task[Code]:
        return Task(self.question(self._checked(config)), code)

    def debug(
        self, config: Config | None, budget: object = DEBUG_BUDGET, callbacks: bool = False, timeout: float = TIMEOUT
    ) -> Task[Diagnosis]:
        if not isinstance(callbacks, bool):
            raise TypeError("callbacks must be True or False. The callbacks themselves go to Workbench, as to fit.")
        work = functools.partial(debug, budget=read_argument("budget", duration, budget), callbacks=callbacks)
        return Task(self._of_one_process(config, timeout=timeout), work)

    def capacity(self, max_memory: Size, config: Config | None = None, timeout: float = TIMEOUT) -> Task[Capacity]:
        if max_memory is None and self.subject.machine.gpus:
            raise ValueError('Name the memory that the GPU may use, as in capacity(max_memory="16GB").')
        limit = max(1_000_000, int(0.8 * memory.spare())) if max_memory is None else max_memory
        return Task(self._of_one_process(config, limit, timeout), capacity)

    def scale(self, experiment: Experiment, config: Config | None, timeout: float = TIMEOUT) -> Task[Scaling]:
        question = self.question(config, timeout=timeout)
        experiment = dataclasses.replace(experiment, redundancy=experiment.redundancy or question.baseline.redundancy)
        unused = dict.fromkeys(("strategy", "replicas", "redundancy", "steps_per_execution", "pins"))
        question = dataclasses.replace(question, baseline=changed(question.baseline, **unused))
        return Task(question, functools.partial(scale, experiment=experiment))

    def placement(
        self, config: Config | None, pins: object = None, devices: object = 2, timeout: float = TIMEOUT
    ) -> Task[Placement]:
        config = Config() if config is None else self._checked(config)
        config = config if pins is None else changed(config, pins=pins)
        if isinstance(devices, Iterable) and not isinstance(devices, str):
            names = list(dict.fromkeys(read_argument("devices", device, name) for name in devices))
        else:
            number = read_argument("devices", count, devices)
            kind = "GPU" if len(self.subject.machine.gpus) >= number else "CPU"
            names = [f"{kind}:{index}" for index in range(min(number, MOST_LOCAL_REPLICAS))]
        return Task(self.question(config, timeout=timeout), functools.partial(placement, devices=names))

    def fit(
        self,
        config: Config | None,
        epochs: int | None,
        checkpoint: str | os.PathLike[str] | None,
        checkpoint_every: int | None = None,
        timeout: float = TIMEOUT,
        join_timeout: float | None = None,
    ) -> tuple[Question, FitPlan]:
        question = self.question(config, timeout=timeout)
        if question.baseline.initializer:
            raise ValueError("fit does not take initializer, which would discard the weights. Set it in your model.")
        if checkpoint_every is not None and checkpoint is None:
            raise ValueError("checkpoint_every needs a folder to write to. Name one in checkpoint.")
        question = question if join_timeout is None else self._joined(question, join_timeout)
        if question.hosts and question.baseline.strategy not in IN_PROCESSES:
            if question.baseline.strategy:
                raise ValueError(
                    f"The environment names a cluster, and every task would train {question.baseline.strategy} by "
                    f"itself. Choose one of {', '.join(IN_PROCESSES)}, or start one task without TF_CONFIG."
                )
            question = dataclasses.replace(
                question, baseline=changed(question.baseline, strategy=question.hosts.strategy)
            )
        plan = FitPlan(
            epochs=(self.subject.epochs or FIT_EPOCHS) if epochs is None else read_argument("epochs", count, epochs),
            checkpoint=None if checkpoint is None else writable_folder(checkpoint, "Checkpoints", "checkpoint folder"),
            checkpoint_every=optional("checkpoint_every", count, checkpoint_every),
            callbacks="callbacks",
            stop_file=self.subject.folder / f"stop-{uuid.uuid4().hex}",
            hosts=hosts_for(question, question.baseline),
        )
        return question, plan

    def compress(self, wishes: Wishes, timeout: float = TIMEOUT) -> Task[Compression]:
        return Task(self.question(timeout=timeout), functools.partial(compress, wishes=wishes))

    def _checked(self, config: object) -> Config:
        if not isinstance(config, Config):
            raise TypeError(f"A setting must be a Config, such as wb.Config(batch_size=256), but got {config!r}.")
        gpus = len(self.subject.machine.gpus)
        if config.device and config.device not in self.devices:
            remedy = "Leave device out, or install TensorFlow's GPU support" if not gpus else "Choose one of those"
            raise ValueError(f"There is no {config.device}: TensorFlow finds {', '.join(self.devices)}. {remedy}.")
        if not (config.strategy in IN_PROCESSES and is_launched()):
            self._check_replicas(config, None)
        if 1 < gpus < (config.replicas or 0) and config.device != "CPU:0" and config.strategy not in IN_PROCESSES:
            raise ValueError(f"replicas={config.replicas} needs as many GPUs, and there are {gpus}. Ask for fewer.")
        return config

    @staticmethod
    def _check_replicas(config: Config, hosts: int | None) -> None:
        if (asked := replication(config, hosts)) and not hosts and asked.replicas > MOST_LOCAL_REPLICAS:
            raise ValueError(
                f"{asked.replicas} replicas would be as many processes on this machine. Ask for up to "
                f"{MOST_LOCAL_REPLICAS}, or start a real cluster."
            )
