"""What `tune` decides, on made-up turns with seeded noise. Its real workers are in test_tune.py."""

import dataclasses
import re

import pytest

import workbench as wb
from tests import helpers
from tests.measure.made_up import World, product_of
from workbench.config.knobs import KNOBS
from workbench.config.traits import Trait
from workbench.measure.statistics import throughput
from workbench.questions.tune.run import tune_task
from workbench.questions.tune.space import Known

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

BOTH = {"cache": [True], "steps_per_execution": [8]}


@pytest.fixture
def tuned(plain, monkeypatch):
    def tune(world, knobs, budget=1000, known=None, on_progress=lambda _: None):
        world.install_for_tune(monkeypatch)
        machine = helpers.MACHINE
        workload = dataclasses.replace(
            plain._session.workload, machine=machine, epochs=world.epochs
        )
        task = tune_task(workload, budget, None, knobs, known or Known())
        return task.work(task.options, on_progress)

    return tune


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("gain", "spread", "stays"), [(1.04, 0.3, False), (1.0, 0.02, False), (1.5, 0.05, True)]
)
def test_a_knob_stays_only_if_its_own_gain_is_shown(tuned, gain, spread, stays, seed):
    world = World(product_of(cache=10, steps_per_execution=gain), spread=spread, seed=seed)
    tuning = tuned(world, BOTH)
    assert tuning.best.config == wb.Config(cache=True, steps_per_execution=8 if stays else None)
    assert all(low > 1.02 for low, _ in tuning.contribution_intervals.values())


def test_each_knob_is_worth_its_own_factor(tuned):
    tuning = tuned(World(product_of(cache=4, steps_per_execution=1.5), epochs=10_000), BOTH)
    assert tuning.contributions == pytest.approx({"cache": 4, "steps_per_execution": 1.5}, rel=0.1)


def test_of_two_knobs_that_each_make_the_other_needless_one_stays(tuned):
    tuning = tuned(World(lambda knobs: 5 if knobs else 1), {"cache": [True], "parallel_map": [8]})
    assert tuning.best.config in {wb.Config(cache=True), wb.Config(parallel_map=8)}


def test_two_knobs_that_gain_only_together_both_stay(tuned):
    tuning = tuned(World(lambda knobs: 3 if len(knobs) == 2 else 1), BOTH)
    assert tuning.best.config == wb.Config(cache=True, steps_per_execution=8)


@pytest.mark.parametrize(
    ("load", "knobs", "threads"),
    [(0.0, None, 1), (0.6, None, None), (0.6, ["cache", "threads"], 1)],
)
def test_fewer_threads_are_not_chosen_on_a_busy_machine_unless_asked_for(
    tuned, load, knobs, threads
):
    tuning = tuned(World(product_of(cache=3, threads=1.5), load=load), knobs)
    assert tuning.best.config == wb.Config(cache=True, threads=threads)
    assert any("threads is left out" in note for note in tuning.notes) == (threads is None)


def test_the_winners_figures_are_those_of_fresh_workers(tuned):
    world = World(product_of(cache=3), spread=0.1)
    tuning = tuned(world, ["cache"])
    *_, baseline, winner = world.workers
    assert [worker.config for worker in world.workers].count(winner.config) > 1
    assert tuning.best.throughput == throughput(winner.turns).value
    assert tuning.baseline.throughput == throughput(baseline.turns).value


def test_a_short_job_gets_a_quick_first_epoch_and_its_own_gain_leads(tuned):
    def first_epoch_speed(knobs):
        return 10 if "parallel_map" in knobs else 1

    def speed(knobs):
        return 20 if "cache" in knobs else first_epoch_speed(knobs)

    world = World(speed, first_epoch_speed, epochs=2)
    tuning = tuned(world, {"cache": [True], "parallel_map": [32]})
    assert tuning.best.config.parallel_map == 32, tuning
    (cached,) = (trial for trial in tuning.trials if trial.config == wb.Config(cache=True))
    assert cached.job_speedup < 3 < cached.speedup
    assert re.search(r"is ([\d.]+)× faster \(.*?\) over this fit", str(tuning))


def test_faster_steps_do_not_win_a_job_that_cannot_repay_their_start(tuned):
    def world(epochs):
        return World(product_of(xla=2), startup=lambda knobs: 200 if knobs else 0.1, epochs=epochs)

    short = tuned(world(2), {"xla": [True]}, budget=10_000)
    long = tuned(world(2000), {"xla": [True]}, budget=10_000)
    assert (short.best.config, long.best.config) == (wb.Config(), wb.Config(xla=True))
    assert "too short to gain" in str(short)
    assert "Left to try: batch size and precision" in str(short)


def test_a_budget_too_short_for_the_whole_search_is_spent_on_the_likeliest_knob(tuned):
    tuning = tuned(World(product_of(cache=5, parallel_map=2)), None, budget=15)
    assert tuning.trials[0].config == tuning.best.config == wb.Config(cache=True), tuning
    assert (tuning.status, tuning.is_confirmed) == ("ok", True)
    assert "parallel_map" in tuning.untried


@pytest.mark.parametrize("budget", [30, 60, 120])
def test_it_ends_within_its_budget(tuned, budget):
    world = World(product_of(cache=3, steps_per_execution=1.5, threads=1.2))
    tuning = tuned(world, None, budget)
    assert (tuning.best.config.cache, tuning.is_confirmed) == (True, True)
    assert world.now <= budget


def test_an_interrupt_keeps_what_was_measured(tuned):
    def interrupt(progress):
        if progress.activity == "measuring the winner afresh":
            raise KeyboardInterrupt

    tuning = tuned(World(product_of(parallel_map=4)), {"parallel_map": [16]}, on_progress=interrupt)
    assert (tuning.status, tuning.best.config) == ("cancelled", wb.Config(parallel_map=16))
    assert any("afresh" in warning for warning in tuning.warnings)


def test_a_knob_that_fails_the_last_check_gives_way_to_one_that_it_had_made_needless(tuned):
    world = World(
        lambda knobs: 10 if "cache" in knobs else 3 if knobs else 1,
        patch_problem=lambda knobs: "the loss differs" if "cache" in knobs else "",
    )
    tuning = tuned(world, {"cache": [True], "parallel_map": [8]})
    assert tuning.code == f"the patch for {wb.Config(parallel_map=8)}"
    assert "The last check dropped cache: with it, the loss differs." in tuning.notes
    assert {trial.status for trial in tuning.trials if trial.config.cache} == {"failed"}


@pytest.mark.parametrize(
    ("knobs", "verdicts", "winner"),
    [
        ({"batch_size": [256]}, ["worse"], {}),
        (
            {"batch_size": [256], "learning_rate": [0.02]},
            ["worse", "learns"],
            {"batch_size": 256, "learning_rate": 0.02},
        ),
    ],
)
def test_a_batch_that_learns_worse_wins_only_with_a_scaled_learning_rate(
    tuned, knobs, verdicts, winner
):
    world = World(product_of(batch_size=4), learns=lambda knobs: "learning_rate" in knobs)
    tuning = tuned(world, knobs)
    assert [check.verdict for check in tuning.checks] == verdicts
    assert tuning.best.config == wb.Config(**winner)


def test_it_opens_with_the_fixes_of_a_diagnosis(tuned):
    known = Known(fixes=[wb.Config(parallel_map=4), wb.Config(batch_size=256)])
    tuning = tuned(World(product_of(parallel_map=3)), ["cache", "parallel_map"], known=known)
    assert tuning.trials[0].config == tuning.best.config == wb.Config(parallel_map=4)


def test_it_opens_with_any_knob_that_is_declared_to_remove_waste(tuned, monkeypatch):
    declared = dataclasses.replace(KNOBS["threads"], traits=Trait.REMOVES_WASTE)
    monkeypatch.setitem(KNOBS, "threads", declared)
    tuning = tuned(World(product_of(cache=3)), ["cache", "threads"])
    assert tuning.trials[0].config == wb.Config(threads=1)
