"""The scripts in tests/cases/ and the three examples give their right answers."""

import pytest

import workbench as wb
from tests import helpers
from tests.helpers import case
from tests.panel.short_runs import ShortRuns


def test_waiting_reads():
    with case("waiting_reads") as bench:
        comparison = bench.compare(wb.Config(parallel_map=8))
    assert comparison.baseline.throughput < 500
    assert comparison.trials[0].verdict == "faster"


def test_python_map_is_cached_from_the_second_epoch():
    with case("python_map") as bench:
        trial = helpers.good_burst(bench, cache=True)
    assert trial.effective.cache
    assert trial.first_epoch_throughput < trial.throughput


def test_varying_lengths():
    with case("varying_lengths") as bench:
        assert "compiles again" in helpers.good_burst(bench).notes[0]
        trial = helpers.good_burst(bench, xla=False, batch_size=64)
    assert (trial.effective.batch_size, trial.effective.xla, trial.notes) == (32, False, [])
    assert "no single batch stage" in trial.ignored["batch_size"]


def test_lookup_blocks_xla():
    with case("lookup_blocks_xla") as bench:
        (trial,) = bench.compare(wb.Config(xla=True), effort=helpers.QUICK).trials
    assert trial.effective.xla is False
    assert "city_lookup" in trial.ignored["xla"]
    assert trial.turns == 3  # nothing changed, so there is no close call to settle


def test_float32_constant_fails_as_a_row_and_the_others_stand():
    with case("float32_constant") as bench:
        comparison = bench.compare(
            wb.Config(precision="bf16"), wb.Config(batch_size=512), effort=helpers.QUICK
        )
    failed, other = comparison.trials
    assert (failed.status, failed.throughput, failed.speedup, failed.verdict) == (
        "failed",
        None,
        None,
        None,
    )
    assert "`offset` (float32_constant.py:14)" in failed.message
    assert "compute_dtype" in failed.message
    assert (other.status, comparison.baseline.status) == ("ok", "ok")
    assert other.effective.batch_size == 512 != comparison.baseline.effective.batch_size
    assert None not in (other.throughput, other.speedup, other.interval, other.verdict)
    assert other.turns >= 3  # it went on taking turns after the other row had failed


def test_label_out_of_range():
    with case("label_out_of_range") as bench:
        comparison = bench.compare(wb.Config(batch_size=64))
    assert comparison.baseline.status == comparison.trials[0].status == "failed"
    assert "label value of 4" in comparison.baseline.message
    assert "The code as written failed" in str(comparison)


@pytest.mark.parametrize(
    ("name", "knobs"),
    helpers.long_except(
        [
            ("two_optimizers", {}),
            ("two_optimizers", {"batch_size": 128, "xla": True, "steps_per_execution": 8}),
            ("two_optimizers", {"precision": "mixed_bfloat16", "strategy": "mirrored"}),
            ("frozen_augmentation", {"cache": False}),
            ("growing_list", {"parallel_map": 2}),
            ("heavy_conv", {"prefetch": 0}),
            ("missing_cell", {"batch_size": 100}),
            ("row_generator", {"batch_size": 32}),
            ("tiny_steps", {"steps_per_execution": 32}),
            ("zero_distance", {"batch_size": 64}),
        ],
        1,
        2,
    ),
)
def test_runs_with(name, knobs):
    with case(name) as bench:
        trial = helpers.good_burst(bench, **knobs)
    assert knobs.items() <= trial.effective.to_dict().items()
    assert not trial.ignored


@pytest.mark.parametrize("name", helpers.long_except(["images", "text", "table"], "table"))
def test_the_panel_measures_each_example(name, monkeypatch):
    ShortRuns(monkeypatch.setattr)
    with wb.example(name) as bench:
        panel = bench.panel()
        panel._controls.show(wb.Config(batch_size=512, precision="bf16", strategy="mirrored"))
        assert panel.wait(250)
        (trial,) = bench.results[-1].trials
    assert trial.status == "ok", trial.message
    assert (trial.effective.batch_size, trial.effective.replicas, trial.ignored) == (512, 2, {})
    assert trial.effective.precision == "mixed_bfloat16"
    assert "batch 512" in panel._view.table.value
