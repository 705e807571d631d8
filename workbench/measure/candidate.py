"""One Config within a comparison: its current worker, and all that its workers have measured."""

import pickle
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, Literal

from workbench.config import Config
from workbench.config.knobs import KNOBS
from workbench.config.replication import IN_PROCESSES
from workbench.measure import statistics, workers
from workbench.protocol.messages import Failure, Readback, Reading, Request, Traced, Turn
from workbench.results.context import Snapshot
from workbench.results.trial import Trial
from workbench.runner import memory
from workbench.runner.process import Cancelled, Limits, Worker, WorkerLost


class Arm:
    def __init__(self, workload: Path, config: Config, limits: Limits, **options: Any) -> None:
        """`options` go to `worker.burst.main`. They make it an experiment, whose workers are never reused."""
        self.config, self.limits, self._options = config, limits, options
        self.failure: Failure | None = None
        self.crowded = False  # it ran out of memory, maybe only because other workers held some
        self.done = False
        self.turns: list[Turn] = []
        self.blocks: list[list[statistics.Pair]] = []
        self.alpha = statistics.looks(1)[0].alpha
        self.least_spread = statistics.PROCESS_SPREAD
        self._workload = workload
        self._lost_server = False
        self._phase: Literal["tracing", "traced", "ready"] = "ready"
        self._worker: Worker | None = None
        self._readings: list[Reading] = []  # the latest from each of its processes

    @property
    def changes_nothing(self) -> bool:
        """Whether it sets knobs, and every one was ignored."""
        knobs = self.config.to_dict().keys()
        return bool(knobs and self._readings) and knobs <= self._readings[-1].readback.ignored.keys()

    @property
    def readback(self) -> Readback:
        return self._readings[-1].readback if self._readings else Readback()

    @property
    def ignored(self) -> dict[str, str]:
        return self.readback.ignored

    @property
    def rough_rate(self) -> float:
        return self._readings[-1].turn.rate

    def take_warm(self) -> None:
        if self.needs_worker and not self._options and (kept := workers.warm.take((self._workload, self.config))):
            self._worker, latest = kept
            assert latest
            self._readings.append(latest)
            self._phase = "ready"

    @property
    def needs_worker(self) -> bool:
        return not (self.failure or self._worker)

    def launch(self) -> None:
        """Start a new worker, which loads and traces by itself while others do the same."""
        if self.limits.cancel.is_set():
            raise Cancelled
        request = pickle.dumps(Request(self._workload, self.config, self._options))
        plain = not self._options and not any(KNOBS[name].of_process for name in self.config.to_dict())
        if plain and (spare := workers.warm.take((self._workload, None))):
            self._worker, self._phase = spare[0], "tracing"
            self._worker.resume(request)
            return
        self._worker, self._phase = Worker(workers.launcher, "workbench.worker.timing.burst:main", request), "tracing"
        self._worker.begin(self.limits)

    def await_trace(self) -> None:
        if self._worker and self._phase == "tracing":
            self._phase = "traced"
            self._receive()
            if self._lost_server:  # once more, on a new server
                self.failure = None
                self.launch()
                self._phase = "traced"
                self._receive()

    def start(self, on_first_number: Callable[[], None]) -> None:
        """Bring a worker to its first turn, launching one if there is none."""
        if self.needs_worker:
            self.launch()
        self.await_trace()
        if self._worker and self._phase == "traced":
            self._phase, earlier = "ready", len(self._readings)
            self._worker.resume()
            while reading := self._receive():
                self._readings[earlier:] = [reading]
                if reading.paused:
                    return
                if not self.turns:
                    on_first_number()

    def take_turn(self) -> Reading | None:
        if self._worker is None:
            return None
        if self.limits.cancel.is_set():
            raise Cancelled
        self._worker.resume()
        if reading := self._receive():
            self._readings[-1] = reading
            self.turns.append(reading.turn)
        return reading

    def stop(self, keep_warm: bool = False) -> None:
        worker, self._worker = self._worker, None
        reusable = self._phase == "ready" and self._readings and self.readback.steady and not self._options
        if worker and keep_warm and reusable and worker.is_paused():
            workers.warm.keep((self._workload, self.config), worker, self._readings[-1])
        elif worker:
            worker.close()

    def drop_if_ended(self) -> None:
        """After a cancel, which can end a worker within its turn."""
        if self._worker and not (self._phase == "ready" and self._worker.is_paused()):
            self.stop()

    def forget(self) -> None:
        """Start over."""
        self.stop()
        self.failure, self.crowded, self.done = None, False, False
        self.turns, self.blocks, self._readings = [], [], []

    def _receive(self) -> Reading | None:
        assert self._worker
        self._lost_server = False
        try:
            message = pickle.loads(self._worker.receive(self.limits))
        except WorkerLost as lost:
            message = workers.loss_as_failure(lost, self.limits)
            self._lost_server = lost.cause == "server"
        if isinstance(message, Traced):
            return None
        if isinstance(message, Reading):
            peak = message.peak_device_memory or message.peak_host_memory
            if self.limits.max_memory is None or peak <= self.limits.max_memory:
                return message
            message = workers.over_limit(self.limits)
        self.failure = message
        self.crowded = message.status == "out_of_memory" and message != workers.over_limit(self.limits)
        self.stop()
        return None

    def speedup(self) -> statistics.Estimate | None:
        return statistics.speedup(self.blocks, self.alpha, self.least_spread) if any(self.blocks) else None

    def trial(self, snapshot: Snapshot, is_baseline: bool = False) -> Trial:
        """What is known so far. Until the arm is done, that is a cancelled trial."""
        fields: dict[str, Any] = {"config": self.config, "snapshot": snapshot}
        if self._readings:
            readback = self._readings[-1].readback
            fields |= {name: getattr(readback, name) for name in ("effective", "ignored", "provenance", "staleness")}
            fields["notes"] = [*readback.notes, *readback.cautions]
        if self.failure:
            return Trial(**fields, status=self.failure.status, message=self.failure.message)
        if self._readings:
            fields |= self._numbers()
            if fields["peak_host_memory"] > memory.total():
                fields["notes"] = [*fields["notes"], "On all the data, this would not fit in this machine's memory."]
        if is_baseline and self.turns:
            fields["speedup"] = 1.0
        elif speedup := self.speedup():
            verdict = statistics.verdict(speedup.interval)
            fields |= {"speedup": speedup.value, "interval": speedup.interval, "verdict": verdict}
        if self.done:
            return Trial(**fields, status="ok")
        return Trial(**fields, status="cancelled", message="Stopped before it finished. Run it again for a verdict.")

    def _numbers(self) -> dict[str, Any]:
        readings = self._readings
        rate = statistics.throughput(self.turns or [readings[-1].turn])
        first_epochs = [reading.readback.first_epoch_throughput or rate.value for reading in readings]
        unmeasured = self.readback.effective.cache and (
            self._options.get("planning") == "brief" or self.config.strategy in IN_PROCESSES
        )
        return {
            "throughput": rate.value,
            "throughput_interval": rate.interval,
            "first_epoch_throughput": None if unmeasured else median(first_epochs),
            "peak_host_memory": max(reading.peak_host_memory for reading in readings),
            "peak_device_memory": max(reading.peak_device_memory or 0 for reading in readings) or None,
            "startup": readings[0].readback.startup,
            "turns": len(self.turns),
            "processes": len(readings),
        }
