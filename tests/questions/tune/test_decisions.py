"""What `tune` decides, on made-up turns with seeded noise. Its real workers are in test_tune.py."""

import math
import random
import types

import pytest

import workbench as wb
from workbench.measure import candidate, scheduler
from workbench.protocol.job_costs import JobCosts, TimeJob
from workbench.protocol.messages import Readback, Traced, Turn, TurnReport
from workbench.questions.tune.patches import Patches
from workbench.runner import quiet

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


class MadeUpWorker:
    """Answers as a burst does, at the speed that `speed_of` gives its knobs."""

    def __init__(self, burst, config, speed_of, noise):
        self.worker = types.SimpleNamespace(is_paused=lambda: False, close=lambda: None)
        self._rate = 1000 * (3 if burst.part == "held" else speed_of(config.to_dict()))
        self._readback = Readback(
            effective=wb.Config(**{"batch_size": 32} | config.to_dict()), startup=0.1
        )
        self._noise, self._commands = noise, []

    def resume(self, command=None):
        self._commands.append(command)

    def receive(self):
        if not self._commands:
            return Traced()
        is_asked = isinstance(self._commands[-1], TimeJob)
        job = JobCosts(epochs=100, examples=100_000, startup=0.1) if is_asked else None
        return TurnReport(
            Turn(self._rate * self._noise(), 1), self._readback, 10**8, None, 0, True, job
        )


@pytest.fixture
def tuned(plain, monkeypatch):
    def tune(speed_of, knobs, spread=0.02, seed=0, load=0.0):
        draws = random.Random(seed)

        def start(burst, _snapshot, config, _limits):
            return MadeUpWorker(burst, config, speed_of, lambda: math.exp(draws.gauss(0, spread)))

        monkeypatch.setattr(candidate, "start_worker", start)
        monkeypatch.setattr(
            scheduler, "random", types.SimpleNamespace(Random=lambda: random.Random(seed))
        )
        monkeypatch.setattr(quiet.LoadMeter, "foreign_share", lambda _: load)
        monkeypatch.setattr(Patches, "best_part", lambda _, winner, *rest: (winner, {}))
        return plain.tune(1000, knobs=knobs)

    return tune


def product_of(**gains):
    return lambda knobs: math.prod(gains.get(name, 1) for name in knobs)


BOTH = {"cache": [True], "steps_per_execution": [8]}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("gain", "spread", "stays"), [(1.04, 0.3, False), (1.0, 0.02, False), (1.5, 0.05, True)]
)
def test_a_knob_stays_only_if_its_own_gain_is_shown(tuned, gain, spread, stays, seed):
    tuning = tuned(product_of(cache=10, steps_per_execution=gain), BOTH, spread, seed)
    assert tuning.best.config == wb.Config(cache=True, steps_per_execution=8 if stays else None)
    assert all(low > 1.02 for low, _ in tuning.contribution_intervals.values())


def test_of_two_knobs_that_each_make_the_other_needless_one_stays(tuned):
    tuning = tuned(lambda knobs: 5 if knobs else 1, {"cache": [True], "parallel_map": [8]})
    assert tuning.best.config in {wb.Config(cache=True), wb.Config(parallel_map=8)}


def test_two_knobs_that_gain_only_together_both_stay(tuned):
    tuning = tuned(lambda knobs: 3 if len(knobs) == 2 else 1, BOTH)
    assert tuning.best.config == wb.Config(cache=True, steps_per_execution=8)


@pytest.mark.parametrize(("load", "threads"), [(0.0, 1), (0.6, None)])
def test_fewer_threads_are_not_chosen_on_a_busy_machine(tuned, load, threads):
    tuning = tuned(product_of(cache=3, threads=1.5), None, load=load)
    assert (tuning.best.config.cache, tuning.best.config.threads and 1) == (True, threads)
    assert any("threads is left out" in note for note in tuning.notes) == bool(load)
