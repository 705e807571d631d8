"""Each question with its arguments checked, ready to run at once or in the panel's thread."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from workbench.analysis.capacity import capacity
from workbench.analysis.check import check
from workbench.analysis.code import code
from workbench.analysis.compare import compare
from workbench.analysis.debug import debug
from workbench.analysis.diagnose import diagnose
from workbench.analysis.profile import profile
from workbench.analysis.question import OnProgress, Question, Subject
from workbench.analysis.space import read_knobs
from workbench.analysis.spare import prepare_spare
from workbench.analysis.tune import tune
from workbench.config import Config
from workbench.config.values import count, duration, memory_size, positive, read_argument
from workbench.records.capacity import Capacity
from workbench.records.check import Check
from workbench.records.code import Code
from workbench.records.comparison import Comparison
from workbench.records.diagnosis import Diagnosis, Split
from workbench.records.profile import Profile
from workbench.records.tuning import Tuning
from workbench.runner import memory
from workbench.runner.process import Limits

TIMEOUT = 300.0
TUNE_BUDGET, CHECK_BUDGET, DEBUG_BUDGET = 120.0, 60.0, 20.0
SEEDS = 3
LOGDIR = "logs/"

R = TypeVar("R", covariant=True)
Size = int | str | None


@dataclass(frozen=True)
class Task(Generic[R]):
    question: Question
    work: Callable[[Question, OnProgress], R]


class Tasks:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self.devices = ["CPU:0", *(f"GPU:{index}" for index in range(len(subject.machine.gpus)))]

    def question(self, config: Config | None = None, max_memory: Size = None, timeout: float = TIMEOUT) -> Question:
        limit = None if max_memory is None else read_argument("max_memory", memory_size, max_memory)
        limits = Limits(read_argument("timeout", duration, timeout), limit, not self._subject.machine.gpus)
        return Question(self._subject, limits, Config() if config is None else self._checked(config))

    def compare(
        self, configs: Sequence[Config], effort: float = 1, max_memory: Size = None, timeout: float = TIMEOUT
    ) -> Task[Comparison]:
        question = dataclasses.replace(
            self.question(None, max_memory, timeout),
            configs=[self._checked(config) for config in configs],
            effort=read_argument("effort", positive, effort),
        )
        return Task(question, compare)

    def spare(self) -> Task[None]:
        return Task(self.question(), prepare_spare)

    def diagnose(self, config: Config | None, timeout: float = TIMEOUT) -> Task[Diagnosis]:
        return Task(self.question(config, timeout=timeout), diagnose)

    def profile(
        self, config: Config | None, logdir: str | os.PathLike[str] = LOGDIR, timeout: float = TIMEOUT
    ) -> Task[Profile]:
        question, folder = self.question(config, timeout=timeout), Path(logdir).expanduser().absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not os.access(folder, os.W_OK):
                raise PermissionError(13, "Permission denied")
        except OSError as error:
            raise ValueError(
                f"The trace cannot be written into {folder} ({error.strerror}). Choose another logdir."
            ) from None
        return Task(question, functools.partial(profile, logdir=folder))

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
        epochs = None if epochs is None else read_argument("epochs", positive, epochs)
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
        return Task(self.question(config, timeout=timeout), work)

    def capacity(self, max_memory: Size, config: Config | None = None, timeout: float = TIMEOUT) -> Task[Capacity]:
        if max_memory is None and self._subject.machine.gpus:
            raise ValueError('Name the memory that the GPU may use, as in capacity(max_memory="16GB").')
        limit = max(1_000_000, int(0.8 * memory.spare())) if max_memory is None else max_memory
        return Task(self.question(config, limit, timeout), capacity)

    def _checked(self, config: object) -> Config:
        if not isinstance(config, Config):
            raise TypeError(f"A setting must be a Config, such as wb.Config(batch_size=256), but got {config!r}.")
        gpus = len(self._subject.machine.gpus)
        if config.device and config.device not in self.devices:
            remedy = "Leave device out, or install TensorFlow's GPU support" if not gpus else "Choose one of those"
            raise ValueError(f"There is no {config.device}: TensorFlow finds {', '.join(self.devices)}. {remedy}.")
        if 1 < gpus < (config.replicas or 0) and config.device != "CPU:0":
            raise ValueError(f"replicas={config.replicas} needs as many GPUs, and there are {gpus}. Ask for fewer.")
        return config
