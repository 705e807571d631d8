"""How do the schemes of distribution scale? Time each on the same link, in turns with a single replica."""

import dataclasses
import functools
import math
import random
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from workbench.config import Config, changed
from workbench.config.schemes import Medium, Scheme
from workbench.measure import statistics
from workbench.measure.arguments import TIMEOUT, on_the_cpu, read_options
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext
from workbench.measure.options import OnProgress, RunOptions, Task, WorkloadInfo
from workbench.questions.scale.calls import ClusterReady, StartCluster, TurnRequest, TurnResult
from workbench.questions.scale.options import ScaleOptions
from workbench.questions.scale.record import Costs, ScalePoint, Scaling

_TURNS, _TURN_SECONDS, _LEAST_ROUNDS = 5, 0.15, 3
_HELD_BATCHES = 16
_ONE_REPLICA = Scheme("all_reduce", 1)


class ScaleCluster:
    """A local cluster, paused between its turns."""

    def __init__(self, context: RunContext, call: StartCluster, config: Config) -> None:
        self._client = context.start(call, config)
        ready = self._client.receive()
        assert isinstance(ready, ClusterReady)
        self.costs, self.readback = ready

    def take_turn(self, request: TurnRequest) -> TurnResult:
        self._client.resume(request)
        result = self._client.receive()
        assert isinstance(result, TurnResult)
        return result

    def close(self) -> None:
        self._client.close()


@dataclass
class _SchemeRun:
    cluster: ScaleCluster
    request: TurnRequest
    turns: list[TurnResult] = field(default_factory=list)

    def warm_up(self) -> None:
        self.cluster.take_turn(
            dataclasses.replace(self.request, rounds=2, link_mbps=None, straggler=0)
        )
        step = self.cluster.take_turn(dataclasses.replace(self.request, rounds=2)).turn.seconds / 2
        # A turn must be long enough for the straggler's delay to show.
        seconds = max(_TURN_SECONDS, 3 * self.request.straggler)
        rounds = max(_LEAST_ROUNDS if step < 1 else 1, math.ceil(seconds / step))
        self.request = dataclasses.replace(self.request, rounds=rounds)

    def mean(self, name: str) -> float | None:
        values = [getattr(result, name) for result in self.turns]
        return None if None in values else fmean(values)


def scale_task(
    workload: WorkloadInfo, settings: ScaleOptions, config: Config | None, timeout: float = TIMEOUT
) -> Task[Scaling]:
    workload.capabilities.require("scale")
    if config is not None:
        settings = dataclasses.replace(
            settings, redundancy=settings.redundancy or config.redundancy
        )
        config = changed(
            config,
            **dict.fromkeys(("strategy", "replicas", "redundancy", "steps_per_execution", "pins")),
        )
    options = read_options(workload, config, timeout)
    # Each cluster has a server beside its replicas, and the baseline stays alive.
    largest = max(settings.replicas)
    options = on_the_cpu(options, largest + 1, f"{largest} replicas and their server")
    return Task(options, functools.partial(scale, settings=settings))


def scale(options: RunOptions, on_progress: OnProgress, settings: ScaleOptions) -> Scaling:
    context = RunContext(options, on_progress)
    scaler = _Scaler(context, settings)
    with context.running():
        scaler.run()
    link = {
        name: getattr(settings, name)
        for name in ("link_mbps", "multicast", "straggler", "redundancy")
    }
    return Scaling(
        **context.answer(),
        **link,
        threads=scaler.threads,
        points=scaler.points(),
        costs=scaler.costs(),
    )


class _Scaler:
    def __init__(self, context: RunContext, settings: ScaleOptions) -> None:
        self.context, self.settings, self.cores = context, settings, context.workload.machine.cores
        config = context.options.config
        # Each replica gets the same share of the machine at every size, as it would get a machine
        # of its own.
        self.threads = config.threads or max(1, self.cores // max(settings.replicas))
        unset = dict.fromkeys(("replicas", "redundancy", "coding"))
        self.config = changed(config, threads=self.threads, strategy="multi_worker", **unset)
        self.baseline: _SchemeRun | None = None
        # Each with the baseline's turns to pair it with.
        self.runs: list[tuple[_SchemeRun, list[TurnResult]]] = []
        self.failed: list[ScalePoint] = []

    def run(self) -> None:
        context, sizes = self.context, [size for size in self.settings.replicas if size > 1]
        context.report_progress("starting one replica", 0.02)
        self.baseline = _SchemeRun(self._cluster(1), TurnRequest(_ONE_REPLICA, 1))
        context.notes += self.baseline.cluster.readback.without_effect()
        self.baseline.warm_up()
        for place, size in enumerate(sizes):
            context.report_progress(f"starting {size} replicas", 0.1 + 0.9 * place / len(sizes))
            try:
                self._measure(size, 0.9 / len(sizes))
            except RunFailed as failed:
                done = {run.request.scheme for run, _ in self.runs if len(run.turns) > 2}
                self.failed += [
                    _point(s, **failed.failure.fields())
                    for s in self._schemes(size)
                    if s not in done
                ]
        for _ in range(_TURNS - len(self.baseline.turns)):
            self.baseline.turns.append(self.baseline.cluster.take_turn(self.baseline.request))
        gpus = 0 if self.config.device == "CPU:0" else len(context.workload.machine.gpus)
        if crowded := [size for size in sizes if size * self.threads > self.cores and size > gpus]:
            context.notes.append(
                f"From {crowded[0]} replicas on, they share this machine's {self.cores} cores, and"
                " so compute more slowly than replicas with a machine each."
            )

    def _cluster(self, size: int) -> ScaleCluster:
        exact = self.context.options.config.coding == "xor"
        return ScaleCluster(self.context, StartCluster(size, _HELD_BATCHES, exact), self.config)

    def _schemes(self, size: int) -> list[Scheme]:
        schemes = []
        for name in self.settings.schemes:
            try:
                schemes.append(Scheme.of(name, size, self.settings.redundancy))
            except ValueError as error:
                self.context.notes.append(f"{name} is left out at {size} replicas. {error}")
        return schemes

    def _measure(self, size: int, share: float) -> None:
        assert self.baseline
        context, settings, cluster = self.context, self.settings, self._cluster(size)
        link = (settings.link_mbps, settings.multicast, settings.straggler)
        runs = [
            _SchemeRun(cluster, TurnRequest(scheme, 1, *link)) for scheme in self._schemes(size)
        ]
        paired: list[TurnResult] = []
        for run in runs:
            context.stop_if_cancelled()
            run.warm_up()
        self.runs += [(run, paired) for run in runs]
        for _ in range(_TURNS):
            context.report_progress(f"timing {size} replicas", context.done + share / (_TURNS + 1))
            for run in random.SystemRandom().sample([self.baseline, *runs], len(runs) + 1):
                context.stop_if_cancelled()
                run.turns.append(run.cluster.take_turn(run.request))
            paired.append(self.baseline.turns[-1])
        cluster.close()

    def costs(self) -> Costs | None:
        if not (self.baseline and self.baseline.turns):
            return None
        update = self.baseline.mean("update") or 0
        step = fmean(result.turn.seconds / result.rounds for result in self.baseline.turns)
        return dataclasses.replace(
            self.baseline.cluster.costs, gradient_seconds=step - update, update_seconds=update
        )

    def points(self) -> list[ScalePoint]:
        if not (self.baseline and (costs := self.costs())):
            return []
        rate = statistics.throughput([result.turn for result in self.baseline.turns]).value
        step = costs.gradient_seconds + costs.update_seconds
        points = [
            _point(
                _ONE_REPLICA,
                throughput=rate,
                speedup=1.0,
                step=step,
                compute=step,
                bytes_per_step=0.0,
            )
        ]
        points += [
            self._measured(run, paired, rate, costs) for run, paired in self.runs if len(paired) > 2
        ]
        return sorted([*points, *self.failed], key=lambda point: point.replicas)

    def _measured(
        self, run: _SchemeRun, paired: list[TurnResult], rate: float, costs: Costs
    ) -> ScalePoint:
        settings, scheme = self.settings, run.request.scheme
        pairs = [(old.turn, new.turn) for old, new in zip(paired, run.turns, strict=False)]
        speedup = statistics.speedup([pairs], 0.05)
        step = fmean(result.turn.seconds / result.rounds for result in run.turns)
        crowding = max(1.0, scheme.workers * self.threads / self.cores)
        medium: Medium = "multicast" if settings.multicast else "unicast"
        predicted = costs.step(scheme, settings.link_mbps, medium, crowding, settings.straggler)
        counted_bytes = (
            "multicast_bytes" if settings.link_mbps and settings.multicast else "unicast_bytes"
        )
        return _point(
            scheme,
            throughput=rate * speedup.value,
            speedup=speedup.value,
            interval=speedup.interval,
            step=step,
            compute=min(step, (run.mean("compute") or 0) + (run.mean("update") or 0)),
            bytes_per_step=run.mean(counted_bytes),
            wire_bytes=run.mean("wire_bytes"),
            staleness=run.mean("staleness"),
            predicted_step=predicted + costs.on_loopback(scheme),
        )


def _point(scheme: Scheme, **fields: Any) -> ScalePoint:
    return ScalePoint(
        scheme=scheme.name, replicas=scheme.workers, redundancy=scheme.redundancy, **fields
    )
