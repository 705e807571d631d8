import re

import pytest

import workbench as wb
from tests import helpers
from workbench.config.knobs import KNOBS
from workbench.questions.tune import run as tune
from workbench.questions.tune.run import tune_task
from workbench.questions.tune.space import Known, Space, read_knobs
from workbench.results.step_times import Split

# Reads that wait make every margin wide, on any machine.
WAITING = """
    def load(a, b):
        return tf.ensure_shape(tf.numpy_function(lambda a: time.sleep(0.004) or a, [a], tf.float32), [4]), b
    small().fit(rows.map(load).batch(8), epochs=100)
"""


def test_it_finds_the_knob_that_matters_and_removes_the_others(take):
    bench = take(WAITING)
    tuning = bench.tune(60, knobs={"parallel_map": [16], "device": ["CPU:0"], "prefetch": [0]})
    assert (tuning.status, tuning.best.config.parallel_map, tuning.best.verdict) == (
        "ok",
        16,
        "faster",
    ), tuning
    assert tuning.best.config.device is None
    assert tuning.contributions.keys() == tuning.best.config.to_dict().keys()
    assert tuning.contributions["parallel_map"] > 2
    assert all(low > 1.02 for low, _ in tuning.contribution_intervals.values())
    assert not any("afresh" in warning for warning in tuning.warnings)
    assert "num_parallel_calls=16" in tuning.code
    assert tuning.front[-1].speedup == max(trial.speedup for trial in tuning.trials)
    assert tuning.break_even_step >= 1
    assert bench.results == [tuning]


def test_a_short_job_gets_a_quick_first_epoch_and_its_own_gain_leads(take):
    bench = take(WAITING.replace("0.004", "0.012").replace("epochs=100", "epochs=2"))
    tuning = bench.tune(100, knobs={"cache": [True], "parallel_map": [32]})
    assert tuning.best.config.parallel_map == 32, tuning
    (cached,) = (trial for trial in tuning.trials if trial.config == wb.Config(cache=True))
    assert cached.job_speedup < 3 < cached.speedup
    assert re.search(r"is ([\d.]+)× faster \(.*?\) over the whole job", str(tuning))


def test_a_budget_too_short_for_the_whole_search_is_spent_on_the_likeliest_knob(take, monkeypatch):
    monkeypatch.setattr(tune._Tuner, "_final_seconds", lambda _: 1000.0)
    tuning = take(WAITING).tune(60)
    assert tuning.trials[0].config == tuning.best.config == wb.Config(cache=True), tuning
    assert (tuning.status, tuning.is_confirmed, "parallel_map" in tuning.untried) == (
        "ok",
        True,
        True,
    )


@pytest.mark.long
def test_by_default_learning_is_left_alone_and_the_memory_limit_holds(take):
    bench = take("""
        data = tf.data.Dataset.range(40_000).map(lambda i: (tf.sin(tf.fill([20_000], tf.cast(i, tf.float32))), 0.0))
        small(keras.Input((20_000,))).fit(data.batch(8), epochs=20)
    """)
    tuning = bench.tune(60, max_memory="1GB")
    tried = {name for trial in tuning.trials for name in trial.config.to_dict()}
    assert "cache" in tried
    assert not any(KNOBS[name].changes_learning for name in tried)
    # It would take 3 GB.
    assert {trial.status for trial in tuning.trials if trial.config.cache} == {"out_of_memory"}
    assert (tuning.best.config.cache, tuning.best.peak < 1e9) == (None, True)


def test_a_faster_batch_that_learns_worse_does_not_win(take):
    bench = take(
        'small(optimizer="adam").fit(rows.shuffle(256).batch(2), validation_data=(x, y), epochs=20,'
        " validation_freq=20)"
    )
    tuning = bench.tune(200, knobs={"batch_size": [256]})
    assert [(trial.config.batch_size, trial.speedup > 2) for trial in tuning.trials] == [
        (256, True)
    ]
    assert [check.verdict for check in tuning.checks] == ["worse"]
    assert (tuning.best, tuning.code) == (tuning.baseline, "")
    assert "Nothing beats the code as written" in str(tuning)


@pytest.mark.long
def test_faster_steps_do_not_win_a_job_that_cannot_repay_their_start(take):
    body = """
        class Slow(layers.Layer):
            def call(self, a):
                if not tf.executing_eagerly():
                    time.sleep(2)  # as a long compile would
                return a
            def compute_output_shape(self, shape):
                return shape
        small(keras.Input((4,)), Slow(), run_eagerly=True).fit(x, y, epochs={}, verbose=0)
    """
    short, long = (take(body.format(epochs)).tune(60, knobs=["eager"]) for epochs in (2, 2000))
    assert (short.best.config, long.best.config) == (wb.Config(), wb.Config(eager=False))
    assert "too short to gain" in str(short)
    assert "Left to try: batch size and precision" in str(short)


@pytest.mark.long
def test_it_starts_from_the_findings():
    with helpers.case("slow_validation") as bench:
        bench.diagnose()
        bench.compare(wb.Config(cache=True), effort=helpers.QUICK)
        tuning = bench.tune(60, knobs=["cache", "validation_batch_size"])
    assert (
        [trial.config for trial in tuning.trials]
        == [tuning.best.config]
        == [wb.Config(validation_batch_size=256)]
    )
    assert "cache=True was not tried again: it had no effect." in tuning.notes
    assert ".batch(256)" in tuning.code


@pytest.mark.quick
def test_what_is_known_to_lose_is_tried_only_if_it_is_asked_for(plain):
    known = Known(trials=[helpers.made_up_trial(0.41, "slower", {"xla": True})])
    split = Split(step=1, input=0, overhead=0, recompiling=None, compute=1, input_alone=0)
    left, asked = (
        Space(plain._session.workload, {"xla": v}, wb.Config(xla=False), split, known)
        for v in (None, (True,))
    )
    assert (left.values, left.skipped, asked.values) == (
        {},
        {("xla", True): "it measured 0.41×"},
        {"xla": [True]},
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("trial", "untried", "said"),
    [
        (helpers.made_up_trial(0.9, "slower", {"xla": True}), [], "none helps"),
        (helpers.made_up_trial(0.9, "slower", {"xla": True}), ["threads"], "could not tell"),
        (
            helpers.made_up_trial(1.1, "inconclusive", {"xla": True}),
            [],
            "XLA may be faster, but within the noise",
        ),
    ],
)
def test_without_a_winner_it_says_whether_it_could_tell(trial, untried, said):
    baseline, common = (
        helpers.made_up_trial(),
        {"snapshot": helpers.SNAPSHOT, "machine": helpers.MACHINE},
    )
    fields = {"baseline": baseline, "best": baseline, "trials": [trial], "untried": untried}
    assert said in str(
        wb.Tuning(config=wb.Config(), started="", seconds=1, budget=1, **common, **fields)
    )


@pytest.mark.quick
def test_a_tiny_budget_and_a_tiny_limit_say_so(plain):
    tuning = plain.tune(0.2)
    assert (tuning.status, tuning.best, tuning.trials) == ("timeout", None, [])
    assert "The budget of 0.2 s ended before a setting was measured. Give it 20 s" in str(tuning)
    tuning = plain.tune(60, max_memory="50MB")
    assert (tuning.status, tuning.best, tuning.baseline.throughput > 0) == (
        "out_of_memory",
        None,
        True,
    )
    assert "above max_memory (50 MB)" in str(tuning)
    assert len(plain.results) == 2


def test_an_interrupt_keeps_what_was_measured(take):
    session = take(WAITING)._session
    task, searching = tune_task(session.workload, 100, None, {"parallel_map": [16]}, Known()), []

    def interrupt(progress):
        searching.append(progress.activity)
        if "measuring the winner afresh" in searching:
            raise KeyboardInterrupt

    tuning = session.run(task, interrupt)
    assert (tuning.status, tuning.best.config) == ("cancelled", wb.Config(parallel_map=16))
    assert any("afresh" in warning for warning in tuning.warnings)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"budget": 0}, ValueError, "above 0"),
        ({"budget": "a while"}, ValueError, "2 min"),
        ({"knobs": ["prefech"]}, ValueError, "Did you mean 'prefetch'"),
        ({"knobs": []}, ValueError, "empty"),
        ({"knobs": {"threads": [0]}}, ValueError, "1 or more"),
        ({"knobs": 3}, TypeError, "list of names"),
    ],
)
@pytest.mark.quick
def test_bad_arguments(plain, arguments, error, words):
    with pytest.raises(error, match=words):
        plain.tune(**arguments)
    assert helpers.live_workers() == []


@pytest.mark.quick
def test_knobs_as_people_give_them():
    assert read_knobs("xla") == {"xla": None}
    assert read_knobs({"precision": "bf16", "threads": range(1, 3)}) == {
        "precision": ("mixed_bfloat16",),
        "threads": (1, 2),
    }
