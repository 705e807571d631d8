"""Real searches, and `tune`'s arguments and words. Its decisions are in test_decisions.py."""

import pytest

import workbench as wb
from tests import helpers
from workbench.config.knobs import KNOBS
from workbench.protocol.calls import Burst
from workbench.questions.check import run as check
from workbench.questions.tune import learning
from workbench.questions.tune import run as tune
from workbench.questions.tune.space import Known, Space, guessed_split, read_knobs

# Reads that wait make every margin wide, on any machine.
WAITING = """
    def load(a, b):
        slow = tf.numpy_function(lambda a: time.sleep(0.004) or a, [a], tf.float32)
        return tf.ensure_shape(slow, [4]), b
    small().fit(rows.map(load).batch(8), epochs=100)
"""


def test_it_finds_the_knob_that_matters_and_removes_the_others(take, monkeypatch):
    monkeypatch.setattr(tune, "_MOST_FINAL_TURNS", 6)
    bench = take(WAITING)
    tuning = bench.tune(200, knobs={"parallel_map": [16], "device": ["CPU:0"]})
    assert (tuning.status, tuning.best.verdict) == ("ok", "faster"), tuning
    assert tuning.best.config == wb.Config(parallel_map=16)
    assert tuning.contributions.keys() == {"parallel_map"}
    assert tuning.contributions["parallel_map"] > 2
    assert tuning.contribution_intervals["parallel_map"][0] > 1.02
    assert not any("afresh" in warning for warning in tuning.warnings)
    assert "num_parallel_calls=16" in tuning.code
    assert tuning.front[-1].config.parallel_map == 16
    assert tuning.break_even_step >= 1
    assert bench.results == [tuning]


def test_a_brief_burst_times_the_epoch_that_fills_a_cache_if_asked(take):
    burst = Burst(planning="brief", times_first_epoch=True)
    context = helpers.run_context(take(WAITING))
    cached = context.candidate(wb.Config(cache=True), burst=burst)
    cached.run_alone(1)
    trial = context.trial(cached)
    assert trial.first_epoch_throughput < 2 / 0.004 < trial.throughput


@pytest.mark.long
def test_by_default_learning_is_left_alone_and_the_memory_limit_holds(take):
    bench = take("""
        def wide(i):
            return tf.sin(tf.fill([20_000], tf.cast(i, tf.float32))), 0.0
        data = tf.data.Dataset.range(40_000).map(wide)
        small(keras.Input((20_000,))).fit(data.batch(8), epochs=20)
    """)
    tuning = bench.tune(60, max_memory="1GB")
    tried = {name for trial in tuning.trials for name in trial.config.to_dict()}
    assert "cache" in tried
    assert not any(KNOBS[name].changes_learning for name in tried)
    # The cache would take 3 GB.
    assert {trial.status for trial in tuning.trials if trial.config.cache} == {"out_of_memory"}
    assert (tuning.best.config.cache, tuning.best.peak < 1e9) == (None, True)


def test_a_faster_batch_that_learns_worse_does_not_win(take, monkeypatch):
    monkeypatch.setattr(learning, "SEEDS", 2)
    monkeypatch.setattr(check, "_STOPS", 1)
    # Each step waits as long whatever its size, so that the larger batch is faster on any machine.
    bench = take("""
        def load(a, b):
            slow = tf.numpy_function(lambda a: time.sleep(0.01) or a, [a], tf.float32)
            return tf.ensure_shape(slow, [None, 4]), b
        model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid", False, "zeros")])
        model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy")
        model.fit(rows.batch(8).map(load), validation_data=(x, y), epochs=3, validation_freq=4)
    """)
    known = Known(split=guessed_split(0.01, input_share=0.9))  # this spares two workers
    task = tune.tune_task(bench._session.workload, 300, None, {"batch_size": [256]}, known)
    tuning = task.work(task.options, lambda _: None)
    (trial,) = tuning.trials
    assert (trial.config.batch_size, trial.speedup > 2) == (256, True)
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

    def space(values):
        return Space(plain._session.workload, {"xla": values}, wb.Config(xla=False), None, known)

    assert space(None).values == {}
    assert space(None).skipped == {("xla", True): "it measured 0.41×"}
    assert space((True,)).values == {"xla": [True]}


def made_up_tuning(*trials, **fields):
    baseline = helpers.made_up_trial()
    return wb.Tuning(
        config=wb.Config(),
        snapshot=helpers.SNAPSHOT,
        machine=helpers.MACHINE,
        started="",
        seconds=1,
        budget=1,
        baseline=baseline,
        best=baseline,
        trials=list(trials),
        **fields,
    )


@pytest.mark.quick
def test_the_front_has_the_trials_that_none_beats_in_both_speed_and_memory():
    def trial(speedup, megabytes):
        return helpers.made_up_trial(speedup, "faster", peak_host_memory=megabytes * 10**6)

    small, quick, quickest = trial(0.5, 300), trial(2, 500), trial(3, 900)
    beaten = [trial(0.9, 450), trial(1.5, 500), trial(2, 600), trial(2.5, 1000)]
    tuning = made_up_tuning(*beaten, quickest, quick, small)
    assert tuning.front == [small, tuning.baseline, quick, quickest]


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
    assert said in str(made_up_tuning(trial, untried=untried))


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
