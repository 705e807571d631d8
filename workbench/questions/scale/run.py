"""How do the schemes of distribution scale? All take turns in one loop over one link, beside a single replica."""

import dataclasses
import math
import pickle
import random
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self

from workbench.config import changed
from workbench.config.replication import MOST_LOCAL_REPLICAS
from workbench.config.schemes import NAMES, Name, Scheme
from workbench.config.values import count, duration, flag, number, optional, read_argument, several
from workbench.measure import statistics
from workbench.measure.context import Failed, Inquiry, Probe
from workbench.measure.options import OnProgress, Question
from workbench.protocol.messages import Lap, Order
from workbench.questions.scale.record import Costs, ScalePoint, Scaling, read_scheme

_TURNS, _TURN_SECONDS, _LEAST_ROUNDS = 5, 0.15, 3
_HELD_BATCHES = 16
_ALONE = Scheme("all_reduce", 1)


@dataclass(frozen=True)
class Experiment:
    replicas: list[int]
    schemes: list[Name]
    link_mbps: float | None
    multicast: bool
    straggler: float
    redundancy: int | None

    @classmethod
    def read(
        cls,
        replicas: object,
        link_mbps: object = None,
        multicast: object = True,
        straggler: object = None,
        redundancy: object = None,
        schemes: object = None,
    ) -> Self:
        sizes = sorted({read_argument("replicas", count, size) for size in several(replicas)})
        if not sizes or sizes[-1] > MOST_LOCAL_REPLICAS:
            raise ValueError(
                f"replicas must list counts up to {MOST_LOCAL_REPLICAS}, as in [1, 2, 4], since each is a process, "
                f"but got {replicas!r}. The result's `predict` goes further."
            )
        return cls(
            sizes,
            list(dict.fromkeys(read_argument("schemes", read_scheme, name) for name in several(schemes or NAMES))),
            optional("link_mbps", number, link_mbps),
            read_argument("multicast", flag, multicast),
            read_argument("straggler", duration, straggler) if straggler else 0.0,
            optional("redundancy", count, redundancy),
        )


class Track:
    """A cluster of `scale`, paused between laps."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.costs: Costs
        self.costs, self.readback = probe.receive()

    def lap(self, order: Order) -> Lap:
        self._probe.worker.resume(pickle.dumps(order))
        lap: Lap = self._probe.receive()
        return lap

    def close(self) -> None:
        self._probe.worker.close()


@dataclass
class _Runner:
    track: Track
    order: Order
    laps: list[Lap] = field(default_factory=list)

    def warm_up(self) -> None:
        self.track.lap(dataclasses.replace(self.order, rounds=2, link_mbps=None, straggler=0))
        step = self.track.lap(dataclasses.replace(self.order, rounds=2)).turn.seconds / 2
        # A straggler must have its say in each lap.
        seconds = max(_TURN_SECONDS, 3 * self.order.straggler)
        self.order = dataclasses.replace(
            self.order, rounds=max(_LEAST_ROUNDS if step < 1 else 1, math.ceil(seconds / step))
        )

    def mean(self, name: str) -> float | None:
        values = [getattr(lap, name) for lap in self.laps]
        return None if None in values else fmean(values)


def scale(question: Question, on_progress: OnProgress, experiment: Experiment) -> Scaling:
    inquiry = Inquiry(question, on_progress)
    scaler = _Scaler(inquiry, experiment)
    with inquiry.running():
        scaler.run()
    asked = {name: getattr(experiment, name) for name in ("link_mbps", "multicast", "straggler", "redundancy")}
    return Scaling(**inquiry.answer(), **asked, threads=scaler.threads, points=scaler.points(), costs=scaler.costs())


class _Scaler:
    def __init__(self, inquiry: Inquiry, experiment: Experiment) -> None:
        self.inquiry, self.experiment, self.cores = inquiry, experiment, inquiry.subject.machine.cores
        config = inquiry.question.baseline
        # Each replica gets the same share of the machine at every size, as it would get a machine of its own.
        self.threads = config.threads or max(1, self.cores // max(experiment.replicas))
        self.config = changed(
            config, threads=self.threads, strategy="multi_worker", replicas=None, redundancy=None, coding=None
        )
        self.alone: _Runner | None = None
        self.runners: list[tuple[_Runner, list[Lap]]] = []  # with the single replica's laps of the same rounds
        self.failed: list[ScalePoint] = []

    def run(self) -> None:
        inquiry, sizes = self.inquiry, [size for size in self.experiment.replicas if size > 1]
        inquiry.tell("starting one replica", 0.02)
        self.alone = _Runner(self._track(1), Order(_ALONE, 1))
        inquiry.notes += self.alone.track.readback.without_effect()
        self.alone.warm_up()
        for place, size in enumerate(sizes):
            inquiry.tell(f"starting {size} replicas", 0.1 + 0.9 * place / len(sizes))
            try:
                self._measure(size, 0.9 / len(sizes))
            except Failed as failed:
                status, message = failed.failure.status, failed.failure.message
                done = {runner.order.scheme for runner, _ in self.runners if len(runner.laps) > 2}
                self.failed += [_point(s, status=status, message=message) for s in self._schemes(size) if s not in done]
        for _ in range(_TURNS - len(self.alone.laps)):
            self.alone.laps.append(self.alone.track.lap(self.alone.order))
        if crowded := [
            size for size in sizes if size * self.threads > self.cores and size > len(inquiry.subject.machine.gpus)
        ]:
            inquiry.notes.append(
                f"From {crowded[0]} replicas on, they share this machine's {self.cores} cores, and so compute more "
                "slowly than replicas with a machine each."
            )

    def _track(self, size: int) -> Track:
        exact = self.inquiry.question.baseline.coding == "xor"
        return Track(
            self.inquiry.probe(
                "questions.scale.worker.turns", self.config, workers=size, held=_HELD_BATCHES, exact=exact
            )
        )

    def _schemes(self, size: int) -> list[Scheme]:
        schemes = []
        for name in self.experiment.schemes:
            try:
                schemes.append(Scheme.of(name, size, self.experiment.redundancy))
            except ValueError as error:
                self.inquiry.notes.append(f"{name} is left out at {size} replicas. {error}")
        return schemes

    def _measure(self, size: int, share: float) -> None:
        assert self.alone
        inquiry, asked, track = self.inquiry, self.experiment, self._track(size)
        runners = [
            _Runner(track, Order(s, 1, asked.link_mbps, asked.multicast, asked.straggler)) for s in self._schemes(size)
        ]
        beside: list[Lap] = []
        for runner in runners:
            inquiry.stop_if_cancelled()
            runner.warm_up()
        self.runners += [(runner, beside) for runner in runners]
        for _ in range(_TURNS):
            inquiry.tell(f"timing {size} replicas", inquiry.done + share / (_TURNS + 1))
            for runner in random.SystemRandom().sample([self.alone, *runners], len(runners) + 1):
                inquiry.stop_if_cancelled()
                runner.laps.append(runner.track.lap(runner.order))
            beside.append(self.alone.laps[-1])
        track.close()

    def costs(self) -> Costs | None:
        if not (self.alone and self.alone.laps):
            return None
        update = self.alone.mean("update") or 0
        step = fmean(lap.turn.seconds / lap.rounds for lap in self.alone.laps)
        return dataclasses.replace(self.alone.track.costs, gradient_seconds=step - update, update_seconds=update)

    def points(self) -> list[ScalePoint]:
        if not (self.alone and (costs := self.costs())):
            return []
        rate = statistics.throughput([lap.turn for lap in self.alone.laps]).value
        step = costs.gradient_seconds + costs.update_seconds
        points = [_point(_ALONE, throughput=rate, speedup=1.0, step=step, compute=step, bytes_per_step=0.0)]
        points += [self._measured(runner, beside, rate, costs) for runner, beside in self.runners if len(beside) > 2]
        return sorted([*points, *self.failed], key=lambda point: point.replicas)

    def _measured(self, runner: _Runner, beside: list[Lap], rate: float, costs: Costs) -> ScalePoint:
        asked, scheme = self.experiment, runner.order.scheme
        speedup = statistics.speedup(
            [[(old.turn, new.turn) for old, new in zip(beside, runner.laps, strict=False)]], 0.05
        )
        step = fmean(lap.turn.seconds / lap.rounds for lap in runner.laps)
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
            compute=min(step, (runner.mean("compute") or 0) + (runner.mean("update") or 0)),
            bytes_per_step=runner.mean("multicast_bytes" if asked.link_mbps and asked.multicast else "unicast_bytes"),
            wire_bytes=runner.mean("wire_bytes"),
            staleness=runner.mean("staleness"),
            predicted_step=predicted + costs.on_loopback(scheme),
        )


def _point(scheme: Scheme, **fields: Any) -> ScalePoint:
    return ScalePoint(scheme=scheme.name, replicas=scheme.workers, redundancy=scheme.redundancy, **fields)
