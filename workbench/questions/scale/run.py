"""How do the schemes of distribution scale? Time each on the same link, against one replica."""

import functools
import math
import random
from dataclasses import dataclass, field, replace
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

_TURNS = 5
_TURN_SECONDS = 0.15
_LEAST_ROUNDS = 3  # in a turn, unless a step takes a second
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
    # The single replica's turns, one for each of this run's.
    paired: list[TurnResult] = field(default_factory=list)
    turns: list[TurnResult] = field(default_factory=list)

    def warm_up(self) -> None:
        """Trace the scheme, and choose the number of rounds in a turn."""
        self.cluster.take_turn(TurnRequest(self.request.scheme, 2))
        step = self.cluster.take_turn(replace(self.request, rounds=2)).turn.seconds / 2
        # A turn must be long enough for the straggler's delay to show.
        seconds = max(_TURN_SECONDS, 3 * self.request.straggler)
        rounds = max(_LEAST_ROUNDS if step < 1 else 1, math.ceil(seconds / step))
        self.request = replace(self.request, rounds=rounds)

    def take_turn(self) -> None:
        self.turns.append(self.cluster.take_turn(self.request))

    def mean(self, name: str) -> Any:
        """Return the mean of a field of the turns, or None if they lack it."""
        values = [getattr(result, name) for result in self.turns]
        return None if None in values else fmean(values)

    @property
    def step(self) -> float:
        return fmean(result.turn.seconds / result.rounds for result in self.turns)


def scale_task(
    workload: WorkloadInfo, settings: ScaleOptions, config: Config | None, timeout: float = TIMEOUT
) -> Task[Scaling]:
    workload.capabilities.require("scale")
    if config is not None:
        settings = replace(settings, redundancy=settings.redundancy or config.redundancy)
        # `scale` has a loop of its own, and chooses the cluster.
        config = changed(
            config,
            strategy=None,
            replicas=None,
            redundancy=None,
            steps_per_execution=None,
            pins=None,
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
    return Scaling(
        **context.answer(),
        **scaler.results(),
        link_mbps=settings.link_mbps,
        multicast=settings.multicast,
        straggler=settings.straggler,
        redundancy=settings.redundancy,
        threads=scaler.threads,
    )


class _Scaler:
    def __init__(self, context: RunContext, settings: ScaleOptions) -> None:
        self.context = context
        self.settings = settings
        self.cores = context.workload.machine.cores
        # Each replica gets the same share of the machine at every size, as it would get a machine
        # of its own.
        self.threads = context.options.config.threads or max(
            1, self.cores // max(settings.replicas)
        )
        self.baseline: _SchemeRun | None = None
        self.runs: list[_SchemeRun] = []
        self.failed: list[ScalePoint] = []

    def run(self) -> None:
        context = self.context
        context.report_progress("starting one replica", 0.02)
        baseline = self.baseline = _SchemeRun(self._cluster(1), TurnRequest(_ONE_REPLICA, 1))
        context.notes += baseline.cluster.readback.without_effect()
        baseline.warm_up()
        sizes = [size for size in self.settings.replicas if size > 1]
        for place, size in enumerate(sizes):
            context.report_progress(f"starting {size} replicas", 0.1 + 0.9 * place / len(sizes))
            schemes = self._schemes(size)
            try:
                self._measure(baseline, size, schemes, 0.9 / len(sizes))
            except RunFailed as failed:
                done = {run.request.scheme for run in self._measured_runs()}
                fields = failed.failure.fields()
                self.failed += [
                    _point(scheme, **fields) for scheme in schemes if scheme not in done
                ]
        while len(baseline.turns) < _TURNS:
            baseline.take_turn()
        gpus = 0 if context.options.config.device == "CPU:0" else len(context.workload.machine.gpus)
        if crowded := [size for size in sizes if size * self.threads > self.cores and size > gpus]:
            context.notes.append(
                f"From {crowded[0]} replicas on, they share this machine's {self.cores} cores, and"
                " so compute more slowly than replicas with a machine each."
            )

    def _cluster(self, size: int) -> ScaleCluster:
        given = self.context.options.config
        call = StartCluster(size, _HELD_BATCHES, exact=given.coding == "xor")
        config = changed(given, threads=self.threads, strategy="multi_worker", coding=None)
        return ScaleCluster(self.context, call, config)

    def _schemes(self, size: int) -> list[Scheme]:
        schemes = []
        for name in self.settings.schemes:
            try:
                schemes.append(Scheme.of(name, size, self.settings.redundancy))
            except ValueError as error:
                self.context.notes.append(f"{name} is left out at {size} replicas. {error}")
        return schemes

    def _measure(
        self, baseline: _SchemeRun, size: int, schemes: list[Scheme], share: float
    ) -> None:
        """Time the schemes on one cluster. `share` is its part of the whole progress."""
        context = self.context
        cluster = self._cluster(size)
        link = (self.settings.link_mbps, self.settings.multicast, self.settings.straggler)
        paired: list[TurnResult] = []
        runs = [_SchemeRun(cluster, TurnRequest(scheme, 1, *link), paired) for scheme in schemes]
        for run in runs:
            context.stop_if_cancelled()
            run.warm_up()
        self.runs += runs
        for _ in range(_TURNS):
            context.report_progress(f"timing {size} replicas", context.done + share / (_TURNS + 1))
            for run in random.SystemRandom().sample([baseline, *runs], len(runs) + 1):
                context.stop_if_cancelled()
                run.take_turn()
            paired.append(baseline.turns[-1])
        cluster.close()

    def _measured_runs(self) -> list[_SchemeRun]:
        return [run for run in self.runs if len(run.paired) > 2]

    def results(self) -> dict[str, Any]:
        """Return the `costs` and the `points` of the Scaling, if anything was measured."""
        baseline = self.baseline
        if not (baseline and baseline.turns):
            return {}
        step = baseline.step
        update = baseline.mean("update")
        costs = replace(
            baseline.cluster.costs, gradient_seconds=step - update, update_seconds=update
        )
        rate = statistics.throughput([result.turn for result in baseline.turns]).value
        alone = _point(
            _ONE_REPLICA, throughput=rate, speedup=1.0, step=step, compute=step, bytes_per_step=0.0
        )
        measured = [self._measured_point(run, rate, costs) for run in self._measured_runs()]
        points = sorted([alone, *measured, *self.failed], key=lambda point: point.replicas)
        return {"costs": costs, "points": points}

    def _measured_point(self, run: _SchemeRun, rate: float, costs: Costs) -> ScalePoint:
        request = run.request
        scheme = request.scheme
        pairs = [(old.turn, new.turn) for old, new in zip(run.paired, run.turns, strict=False)]
        speedup = statistics.speedup([pairs], 0.05)
        crowding = max(1.0, scheme.workers * self.threads / self.cores)
        medium: Medium = "multicast" if request.multicast else "unicast"
        predicted = costs.step(scheme, request.link_mbps, medium, crowding, request.straggler)
        # Plain loopback has no multicast.
        counted_bytes = f"{medium}_bytes" if request.link_mbps else "unicast_bytes"
        return _point(
            scheme,
            throughput=rate * speedup.value,
            speedup=speedup.value,
            interval=speedup.interval,
            step=run.step,
            compute=min(run.step, run.mean("compute") + run.mean("update")),
            bytes_per_step=run.mean(counted_bytes),
            wire_bytes=run.mean("wire_bytes"),
            staleness=run.mean("staleness"),
            predicted_step=predicted + costs.on_loopback(scheme),
        )


def _point(scheme: Scheme, **fields: Any) -> ScalePoint:
    return ScalePoint(
        scheme=scheme.name, replicas=scheme.workers, redundancy=scheme.redundancy, **fields
    )
