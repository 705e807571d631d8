"""How do the schemes of distribution scale? All take turns in one loop over one link, beside a single replica."""

import dataclasses
import functools
import math
import random
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from workbench.config import Config, changed
from workbench.config.schemes import Scheme
from workbench.measure import statistics
from workbench.measure.arguments import TIMEOUT, read_options
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext
from workbench.measure.options import OnProgress, RunOptions, Task, WorkloadInfo
from workbench.questions.scale.calls import ClusterReady, StartCluster, TurnRequest, TurnResult
from workbench.questions.scale.options import ScaleOptions
from workbench.questions.scale.record import Costs, ScalePoint, Scaling

_TURNS, _TURN_SECONDS, _LEAST_ROUNDS = 5, 0.15, 3
_HELD_BATCHES = 16
_ALONE = Scheme("all_reduce", 1)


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
        self.cluster.take_turn(dataclasses.replace(self.request, rounds=2, link_mbps=None, straggler=0))
        step = self.cluster.take_turn(dataclasses.replace(self.request, rounds=2)).turn.seconds / 2
        # A straggler must have its say in each turn.
        seconds = max(_TURN_SECONDS, 3 * self.request.straggler)
        self.request = dataclasses.replace(
            self.request, rounds=max(_LEAST_ROUNDS if step < 1 else 1, math.ceil(seconds / step))
        )

    def mean(self, name: str) -> float | None:
        values = [getattr(result, name) for result in self.turns]
        return None if None in values else fmean(values)


def scale_task(
    workload: WorkloadInfo, asked: ScaleOptions, config: Config | None, timeout: float = TIMEOUT
) -> Task[Scaling]:
    options = read_options(workload, config, timeout)
    asked = dataclasses.replace(asked, redundancy=asked.redundancy or options.config.redundancy)
    unused = dict.fromkeys(("strategy", "replicas", "redundancy", "steps_per_execution", "pins"))
    options = dataclasses.replace(options, config=changed(options.config, **unused))
    return Task(options, functools.partial(scale, asked=asked))


def scale(options: RunOptions, on_progress: OnProgress, asked: ScaleOptions) -> Scaling:
    context = RunContext(options, on_progress)
    scaler = _Scaler(context, asked)
    with context.running():
        scaler.run()
    link = {name: getattr(asked, name) for name in ("link_mbps", "multicast", "straggler", "redundancy")}
    return Scaling(**context.answer(), **link, threads=scaler.threads, points=scaler.points(), costs=scaler.costs())


class _Scaler:
    def __init__(self, context: RunContext, asked: ScaleOptions) -> None:
        self.context, self.asked, self.cores = context, asked, context.workload.machine.cores
        config = context.options.config
        # Each replica gets the same share of the machine at every size, as it would get a machine of its own.
        self.threads = config.threads or max(1, self.cores // max(asked.replicas))
        self.config = changed(
            config, threads=self.threads, strategy="multi_worker", replicas=None, redundancy=None, coding=None
        )
        self.alone: _SchemeRun | None = None
        self.runs: list[tuple[_SchemeRun, list[TurnResult]]] = []  # with the single replica's turns of the same rounds
        self.failed: list[ScalePoint] = []

    def run(self) -> None:
        context, sizes = self.context, [size for size in self.asked.replicas if size > 1]
        context.tell("starting one replica", 0.02)
        self.alone = _SchemeRun(self._cluster(1), TurnRequest(_ALONE, 1))
        context.notes += self.alone.cluster.readback.without_effect()
        self.alone.warm_up()
        for place, size in enumerate(sizes):
            context.tell(f"starting {size} replicas", 0.1 + 0.9 * place / len(sizes))
            try:
                self._measure(size, 0.9 / len(sizes))
            except RunFailed as failed:
                done = {run.request.scheme for run, _ in self.runs if len(run.turns) > 2}
                self.failed += [_point(s, **failed.failure.fields()) for s in self._schemes(size) if s not in done]
        for _ in range(_TURNS - len(self.alone.turns)):
            self.alone.turns.append(self.alone.cluster.take_turn(self.alone.request))
        if crowded := [
            size for size in sizes if size * self.threads > self.cores and size > len(context.workload.machine.gpus)
        ]:
            context.notes.append(
                f"From {crowded[0]} replicas on, they share this machine's {self.cores} cores, and so compute more "
                "slowly than replicas with a machine each."
            )

    def _cluster(self, size: int) -> ScaleCluster:
        exact = self.context.options.config.coding == "xor"
        return ScaleCluster(self.context, StartCluster(size, _HELD_BATCHES, exact), self.config)

    def _schemes(self, size: int) -> list[Scheme]:
        schemes = []
        for name in self.asked.schemes:
            try:
                schemes.append(Scheme.of(name, size, self.asked.redundancy))
            except ValueError as error:
                self.context.notes.append(f"{name} is left out at {size} replicas. {error}")
        return schemes

    def _measure(self, size: int, share: float) -> None:
        assert self.alone
        context, asked, cluster = self.context, self.asked, self._cluster(size)
        runs = [
            _SchemeRun(cluster, TurnRequest(s, 1, asked.link_mbps, asked.multicast, asked.straggler))
            for s in self._schemes(size)
        ]
        beside: list[TurnResult] = []
        for run in runs:
            context.stop_if_cancelled()
            run.warm_up()
        self.runs += [(run, beside) for run in runs]
        for _ in range(_TURNS):
            context.tell(f"timing {size} replicas", context.done + share / (_TURNS + 1))
            for run in random.SystemRandom().sample([self.alone, *runs], len(runs) + 1):
                context.stop_if_cancelled()
                run.turns.append(run.cluster.take_turn(run.request))
            beside.append(self.alone.turns[-1])
        cluster.close()

    def costs(self) -> Costs | None:
        if not (self.alone and self.alone.turns):
            return None
        update = self.alone.mean("update") or 0
        step = fmean(result.turn.seconds / result.rounds for result in self.alone.turns)
        return dataclasses.replace(self.alone.cluster.costs, gradient_seconds=step - update, update_seconds=update)

    def points(self) -> list[ScalePoint]:
        if not (self.alone and (costs := self.costs())):
            return []
        rate = statistics.throughput([result.turn for result in self.alone.turns]).value
        step = costs.gradient_seconds + costs.update_seconds
        points = [_point(_ALONE, throughput=rate, speedup=1.0, step=step, compute=step, bytes_per_step=0.0)]
        points += [self._measured(run, beside, rate, costs) for run, beside in self.runs if len(beside) > 2]
        return sorted([*points, *self.failed], key=lambda point: point.replicas)

    def _measured(self, run: _SchemeRun, beside: list[TurnResult], rate: float, costs: Costs) -> ScalePoint:
        asked, scheme = self.asked, run.request.scheme
        speedup = statistics.speedup(
            [[(old.turn, new.turn) for old, new in zip(beside, run.turns, strict=False)]], 0.05
        )
        step = fmean(result.turn.seconds / result.rounds for result in run.turns)
        crowding = max(1.0, scheme.workers * self.threads / self.cores)
        predicted = costs.step(
            scheme, asked.link_mbps, "multicast" if asked.multicast else "unicast", crowding, asked.straggler
        )
        return _point(
            scheme,
            throughput=rate * speedup.value,
            speedup=speedup.value,
            interval=speedup.interval,
            step=step,
            compute=min(step, (run.mean("compute") or 0) + (run.mean("update") or 0)),
            bytes_per_step=run.mean("multicast_bytes" if asked.link_mbps and asked.multicast else "unicast_bytes"),
            wire_bytes=run.mean("wire_bytes"),
            staleness=run.mean("staleness"),
            predicted_step=predicted + costs.on_loopback(scheme),
        )


def _point(scheme: Scheme, **fields: Any) -> ScalePoint:
    return ScalePoint(scheme=scheme.name, replicas=scheme.workers, redundancy=scheme.redundancy, **fields)
