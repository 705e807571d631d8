"""Workers that answer with made-up turns, on a clock that only their work moves."""

import math
import random
import types
from dataclasses import dataclass, field

import workbench as wb
from workbench.measure import candidate, context, deadline, scheduler
from workbench.measure.largest_training import Survey
from workbench.protocol.job_costs import JobCosts, TimeJob
from workbench.protocol.messages import Readback, Traced, Turn, TurnReport
from workbench.questions.tune import learning, patches, run, script, search, tuner
from workbench.runner import quiet
from workbench.runner.process import Cancelled

_RATE = 1000  # examples per second, of the code as written
_TURN_SECONDS = 0.1


def product_of(**gains):
    """A speed in which each knob has a factor of its own."""
    return lambda knobs: math.prod(gains.get(name, 1) for name in knobs)


@dataclass
class World:
    """How the made-up code responds to its knobs. Each function takes a setting's knobs."""

    speed: object
    first_epoch_speed: object = None  # of a setting with a cache
    startup: object = lambda _: 0.1
    learns: object = lambda _: True
    patch_problem: object = lambda _: ""
    epochs: int = 100
    spread: float = 0.02  # of the logarithm of a turn's speed
    load: float = 0.0  # the share of the CPU that other programs use
    seed: int = 0
    now: float = 0.0
    workers: list = field(default_factory=list)

    def install(self, monkeypatch):
        self.draws = random.Random(self.seed)
        order = types.SimpleNamespace(Random=lambda: random.Random(self.seed))
        monkeypatch.setattr(scheduler, "random", order)
        monkeypatch.setattr(candidate, "start_worker", self.start_worker)
        monkeypatch.setattr(quiet.LoadMeter, "foreign_share", lambda _: self.load)

    def install_for_tune(self, monkeypatch):
        """Also replace the clock, and the questions that `tune` asks."""
        self.install(monkeypatch)
        clock = types.SimpleNamespace(monotonic=lambda: self.now)
        for module in (context, deadline, run, script, search, tuner):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(script, "survey", lambda *_: Survey())
        monkeypatch.setattr(learning, "check", self.check)
        monkeypatch.setattr(patches, "code", self.code)

    def start_worker(self, burst, _snapshot, config, limits):
        self.workers.append(Worker(self, burst, config, limits))
        return self.workers[-1]

    def check(self, options, on_progress, *_, **__):
        self.now += 5
        knobs = options.config.to_dict()
        scaled = wb.Config(**{"learning_rate": 0.02} | knobs)
        return wb.Check(
            **context.RunContext(options, on_progress).answer(),
            verdict="learns" if self.learns(knobs) else "worse",
            scalings={} if scaled == options.config else {"square root": scaled},
        )

    def code(self, options, *_):
        self.now += 5
        problem = self.patch_problem(options.config.to_dict())
        return types.SimpleNamespace(
            status="failed" if problem else "ok",
            refusal=problem,
            text=f"the patch for {options.config}",
            is_internal_error=False,
        )


class Worker:
    """Answers as the client of a burst does."""

    def __init__(self, world, burst, config, limits):
        self.world = world
        self.burst = burst
        self.config = config
        self.limits = limits
        self.worker = types.SimpleNamespace(is_paused=lambda: False, close=self.close)
        self.turns = []
        self._commands = []
        knobs = config.to_dict()
        self._rate = _RATE * (3 if burst.part == "held" else world.speed(knobs))
        self._readback = Readback(
            effective=wb.Config(**{"batch_size": 32} | knobs), startup=world.startup(knobs)
        )
        times_first_epoch = burst.times_first_epoch or burst.planning != "brief"
        if config.cache and world.first_epoch_speed and times_first_epoch:
            self._readback.first_epoch_throughput = _RATE * world.first_epoch_speed(knobs)

    def close(self):
        pass

    def resume(self, command=None):
        self._commands.append(command)

    def receive(self):
        world = self.world
        world.now += _TURN_SECONDS if self._commands else 1 + self._readback.startup
        if self.limits.cancel.is_set():
            raise Cancelled
        if not self._commands:
            return Traced()
        noise = math.exp(world.draws.gauss(0, world.spread))
        turn = Turn(self._rate * noise * _TURN_SECONDS, _TURN_SECONDS)
        job = None
        if isinstance(self._commands[-1], TimeJob):
            job = JobCosts(epochs=world.epochs, examples=100_000, startup=self._readback.startup)
        elif len(self._commands) > 1:  # the first resume only warms it up
            self.turns.append(turn)
        return TurnReport(turn, self._readback, 10**8, None, 0, True, job)
