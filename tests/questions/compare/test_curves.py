"""Sweeps as curves: their points, their knee, and how far a batch size is doubled."""

import dataclasses

import pytest

import workbench as wb
from tests import helpers
from tests.helpers import made_up_comparison, made_up_trial
from workbench.questions.compare.curves import curves_of
from workbench.questions.compare.sweep import curve_task, next_batch
from workbench.questions.compare.view import summary

RISING = {16: 0.6, 64: 1.6, 128: 2.0}  # the code as written has a batch of 32
LEVEL = {**RISING, 256: 2.1, 512: 2.05}


def points(speedups, **others):
    return [
        made_up_trial(
            speedup,
            "faster",
            {"batch_size": size, **others},
            peak_host_memory=400_000_000 + size * 10**6,
        )
        for size, speedup in speedups.items()
    ]


def failure(size, status):
    trial = made_up_trial(
        knobs={"batch_size": size}, status=status, throughput=None, peak_host_memory=None
    )
    return dataclasses.replace(trial, speedup=None)


def sweep(*trials, swept=("batch_size",)):
    return dataclasses.replace(made_up_comparison(*trials), swept=list(swept))


@pytest.mark.parametrize(
    ("trials", "sentence", "then"),
    [
        (
            points(LEVEL),
            (
                "Throughput levels off at batch 128: 2.0× the speed as written (1.9 to 2.1), at 528"
                " MB. Batch 512 gives 2.0× the speed as written (1.9 to 2.2), at 912 MB."
            ),
            None,
        ),
        (points({**RISING, 256: 2.1}), "Throughput levels off at batch 128", 512),
        (points(RISING), "Throughput still rises at batch 128, the most that ran: 2.0×", 256),
        (
            points({16: 0.99, 64: 1.02, 128: 0.9}),
            "Throughput gains nothing clear beyond batch 16",
            None,
        ),
        (
            points({16: 0.5, 64: 1.02, 128: 0.6}),
            "levels off at batch 32: the speed as written, at 400 MB.",
            None,
        ),
        (
            [*points(RISING), failure(256, "out_of_memory")],
            "at 528 MB. Batch 256 ran out of memory.",
            None,
        ),
        (
            [*points(RISING), failure(256, "cancelled")],
            "The sweep was stopped before its end.",
            None,
        ),
        (
            [failure(16, "failed"), failure(64, "failed")],
            "None of the 2 settings was shown to be faster",
            None,
        ),
    ],
)
@pytest.mark.quick
def test_the_sentence_names_the_knee_and_the_batch_doubles_until_it_is_passed(
    trials, sentence, then
):
    assert sentence in summary([sweep(*trials)])
    assert next_batch(sweep(*trials)) == (then and wb.Config(batch_size=then))


@pytest.mark.quick
def test_a_batch_larger_than_the_data_lies_on_the_curve_at_its_real_size():
    capped = made_up_trial(3.0, "faster", {"batch_size": 256}, effective=wb.Config(batch_size=200))
    swept = sweep(*points(RISING), capped)
    assert curves_of(swept)[0].speedups[200] == 3.0
    assert "Batch 256 is capped at 200" in summary([swept])
    assert next_batch(swept) is None


@pytest.mark.parametrize(("low", "knee"), [(2.2, 256), (1.9, 128), (0.5, 128)])
@pytest.mark.quick
def test_a_lucky_point_moves_the_knee_only_if_its_interval_does(low, knee):
    lucky = made_up_trial(2.3, "faster", {"batch_size": 256}, interval=(low, 2.8))
    assert curves_of(sweep(*points(RISING), lucky, *points({512: 2.0})))[0].knee == knee
    assert curves_of(sweep(*points(RISING), lucky))[0].knee == 256


@pytest.mark.quick
def test_the_plot_has_a_point_and_an_interval_for_each_value_and_survives_saving(tmp_path):
    swept = sweep(*points(LEVEL), failure(1024, "out_of_memory"))
    (loaded,) = wb.load(wb.Results([swept]).save(tmp_path / "runs.json")).results
    speed, memory = loaded.plot().axes
    sizes = [16, 32, 64, 128, 256, 512]
    assert speed.lines[0].get_xydata().T.tolist() == [
        sizes,
        pytest.approx([600, 1000, 1600, 2000, 2100, 2050]),
    ]
    assert memory.lines[0].get_xydata().T.tolist() == [sizes, [416, 400, 464, 528, 656, 912]]
    lines = [line.get_xydata().ravel().tolist() for line in speed.lines]
    assert pytest.approx([128, 1860, 128, 2140]) in lines
    assert [1024, 0] in lines
    assert speed.get_ylim()[0] == memory.get_ylim()[0] == 0


@pytest.mark.quick
def test_two_knobs_give_a_curve_for_each_value_of_the_other():
    swept = sweep(
        *points(RISING, xla=False),
        *points({16: 2, 64: 3, 128: 3.1}, xla=True),
        swept=("xla", "batch_size"),
    )
    plain, compiled = curves_of(swept)
    assert (list(plain.points), list(compiled.points)) == ([16, 32, 64, 128], [16, 64, 128])
    assert summary([swept]).startswith("With XLA, throughput levels off at batch 64: 3.0×")
    assert {"no XLA", "XLA", "as written"} <= {
        text.get_text() for text in swept.plot().legends[0].get_texts()
    }


@pytest.mark.quick
def test_other_comparisons_keep_their_bars():
    xla = [made_up_trial(1.0, "same", {"xla": value}) for value in (True, False)]
    automatic = [made_up_trial(1.0, "same", {"prefetch": value}) for value in (2, "auto")]
    for comparison in (
        made_up_comparison(*points(LEVEL)),
        sweep(*xla, swept=["xla"]),
        sweep(*automatic, swept=["prefetch"]),
        sweep(*points(LEVEL, xla=True, cache=True), swept=["batch_size", "xla", "cache"]),
    ):
        assert curves_of(comparison) == []
        assert "as written" in {text.get_text() for text in comparison.plot().axes[0].texts}


def test_a_real_sweep_ends_where_memory_does(take):
    """Each step waits as long whatever its size, and a batch of 32 or more takes 400 MB."""
    bench = take("""
    def wait(a):
        time.sleep(0.05)
        return a * np.ones(10**8 if len(a) >= 32 else 1, "f")[0]
    def load(a, b):
        return tf.ensure_shape(tf.numpy_function(wait, [a], tf.float32), [None, 4]), b
    small().fit(rows.repeat().batch(4).map(load), steps_per_epoch=100)
    """)
    task = curve_task(bench._session.workload, "batch_size", wb.Config())
    limit = helpers.good_burst(bench).peak + 200e6
    limits = dataclasses.replace(task.options.limits, max_memory=int(limit))
    swept = task.work(
        dataclasses.replace(task.options, effort=helpers.QUICK, limits=limits), lambda _: None
    )
    *ran, last = swept.trials
    assert [trial.config.batch_size for trial in ran[:3]] == [2, 8, 16]
    assert (last.config.batch_size, last.status) == (2 * ran[-1].config.batch_size, "out_of_memory")
    assert f"still rises at batch {ran[-1].config.batch_size}" in str(swept)
