"""A snapshot and the results measured on it. The API, the panel and the command line all go through here."""

import datetime
import shutil
import threading
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from workbench.analysis import workers
from workbench.analysis.compare import Progress, Question, compare
from workbench.analysis.machine import this_machine
from workbench.config import Config
from workbench.config.values import memory_size, positive, read_argument
from workbench.records.comparison import Comparison
from workbench.records.context import Snapshot
from workbench.records.results import Results
from workbench.runner.process import Limits

DEFAULT_TIMEOUT = 300.0


class Session:
    def __init__(
        self,
        folder: Path,
        name: str,
        parameters: int | None,
        gpus: list[str],
        written: Config,
        unavailable: dict[str, str],
    ) -> None:
        self.folder, self.written, self.unavailable = folder, written, unavailable
        taken = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self.snapshot = Snapshot(id=uuid.uuid4().hex[:8], name=name, parameters=parameters, taken=taken)
        self.machine = this_machine(gpus)
        self.devices = ["CPU:0", *(f"GPU:{index}" for index in range(len(gpus)))]
        self.listeners: list[Callable[[], None]] = []
        self.closed = False
        self._comparisons: list[Comparison] = []
        self._running: set[threading.Event] = set()
        self._changed = threading.Condition()

    @property
    def results(self) -> Results:
        return Results(list(self._comparisons))

    def question(
        self,
        configs: Sequence[Config],
        effort: float = 1,
        max_memory: int | str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Question:
        """Check the arguments of a comparison."""
        if self.closed:
            raise ValueError("This Workbench is closed. Make a new one to measure; this one can still save and report.")
        for config in configs:
            self._check(config)
        limit = None if max_memory is None else read_argument("max_memory", memory_size, max_memory)
        limits = Limits(read_argument("timeout", positive, timeout), limit, limits_host=not self.machine.gpus)
        effort = read_argument("effort", positive, effort)
        return Question(self.folder, self.snapshot, self.machine, configs, effort, limits)

    def measure(self, question: Question, on_progress: Callable[[Progress], None]) -> Comparison:
        with self._changed:
            self._running.add(question.limits.cancel)
        try:
            return compare(question, on_progress)
        finally:
            with self._changed:
                self._running.discard(question.limits.cancel)
                self._changed.notify_all()

    def record(self, comparison: Comparison) -> None:
        with self._changed:
            self._comparisons.append(comparison)
        self._notify()

    def replace(self, old: Comparison, new: Comparison) -> None:
        with self._changed:
            self._comparisons = [new if kept is old else kept for kept in self._comparisons]
        self._notify()

    def end_workers(self) -> None:
        workers.warm.release(lambda key: key[0] == self.folder)

    def close(self) -> None:
        with self._changed:
            self.closed = True
            for cancel in self._running:
                cancel.set()
            self._changed.wait_for(lambda: not self._running, timeout=10)
        self.end_workers()
        shutil.rmtree(self.folder, ignore_errors=True)
        self._notify()

    def _notify(self) -> None:
        for listener in list(self.listeners):
            listener()

    def _check(self, config: object) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"compare takes Configs, as in compare(wb.Config(batch_size=256)), but got {config!r}.")
        gpus = len(self.machine.gpus)
        if config.device and config.device not in self.devices:
            remedy = "Leave device out, or install TensorFlow's GPU support" if not gpus else "Choose one of those"
            raise ValueError(f"There is no {config.device}: TensorFlow finds {', '.join(self.devices)}. {remedy}.")
        if 1 < gpus < (config.replicas or 0) and config.device != "CPU:0":
            raise ValueError(f"replicas={config.replicas} needs as many GPUs, and there are {gpus}. Ask for fewer.")
