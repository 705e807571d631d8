import dataclasses

import pytest
from matplotlib.figure import Figure

import workbench as wb
from tests.helpers import made_up_comparison, made_up_trial
from workbench.questions.compare.view import rows, summary
from workbench.views import outputs, wording
from workbench.views.report import Rendered
from workbench.views.section import Section


@pytest.mark.parametrize(
    ("trial", "sentence"),
    [
        (
            made_up_trial(
                2.9,
                "faster",
                {"batch_size": 256, "xla": True},
                peak_host_memory=540_000_000,
                startup=11.0,
            ),
            (
                "Batch 256 + XLA is 2.9× faster (2.7 to 3.1) and takes 140 MB more. "
                "Compiling takes 10.0 s more, repaid after 60 steps."
            ),
        ),
        (
            made_up_trial(
                0.5, "slower", {"strategy": "mirrored", "batch_size": 32}, provenance="emulated"
            ),
            (
                "Mirrored is slower, at 0.50× the speed (0.47 to 0.54) and takes about the same"
                " memory. (Emulated.)"
            ),
        ),
        (
            made_up_trial(1.0, "inconclusive", {"xla": True}, ignored={"xla": "no way"}),
            (
                "XLA shows no difference beyond 7% (1.00×, 0.93 to 1.07) and takes about the same"
                " memory. XLA had no effect: no way."
            ),
        ),
        (
            made_up_trial(1.3, "inconclusive", {"xla": True}, interval=(0.2, 3.0)),
            (
                "XLA shows no difference beyond a factor of 5 (1.30×, 0.20 to 3.00) and takes about"
                " the same memory."
            ),
        ),
        (
            made_up_trial(knobs={"cache": True}, status="timeout", message="Why."),
            "Cache timed out. Why.",
        ),
    ],
)
@pytest.mark.quick
def test_the_sentence(trial, sentence):
    assert summary([made_up_comparison(trial)]) == sentence


@pytest.mark.parametrize(
    ("startup", "is_old", "is_said"), [(1.7, False, True), (1.7, True, False), (9.0, True, True)]
)
@pytest.mark.quick
def test_an_old_reading_of_the_start_explains_only_a_large_delay(startup, is_old, is_said):
    trial = made_up_trial(2.0, "faster", {"batch_size": 64}, startup=startup)
    assert (
        "Starting takes" in summary([made_up_comparison(trial, startup_is_old=is_old)])
    ) == is_said


@pytest.mark.quick
def test_long_labels_keep_the_knobs_that_tell_them_apart():
    shared = "prefetch auto + parallel map auto + cache + 32 steps per execution"
    labels = ["XLA", f"{shared} + batch 64", f"{shared} + batch 128"]
    short, first, second = wording.shortened(labels)
    assert short == ("XLA", "")
    assert first == (
        "prefetch auto + batch 64 + 3 more",
        "parallel map auto + cache + 32 steps per execution",
    )
    assert second[0] == "prefetch auto + batch 128 + 3 more"


@pytest.mark.parametrize(
    ("value", "words"), [(12345, "12,300"), (387.2, "387"), (1.234, "1.23"), (0.05, "0.0500")]
)
@pytest.mark.quick
def test_rates_have_three_digits(value, words):
    assert wording.rate(value) == words


@pytest.mark.quick
def test_runs_join_one_baseline_through_their_speedups():
    earlier = made_up_comparison(made_up_trial(2.0, "faster", {"xla": True}))
    later = made_up_comparison(
        made_up_trial(3.0, "faster", {"cache": True}, throughput=1500.0), throughput=500.0
    )
    assert [(row.label, row.throughput) for row in rows([earlier, later])] == [
        ("as written", 500),
        ("XLA", 1000),
        ("cache", 1500),
    ]
    assert wb.Results([earlier, later]).to_frame()["throughput"].tolist() == [1000, 2000, 500, 1500]


@pytest.mark.quick
def test_every_record_has_a_table_a_plot_and_a_display():
    failed = made_up_trial(
        knobs={"xla": True}, status="failed", throughput=None, peak_host_memory=None
    )
    failed = dataclasses.replace(failed, speedup=None)
    comparison = made_up_comparison(
        made_up_trial(2.0, "faster", {"cache": True}, provenance="extrapolated"), failed
    )
    for record, count in [
        (comparison, 3),
        (failed, 1),
        (wb.Results([comparison]), 3),
        (wb.Results([]), 0),
    ]:
        assert len(record.to_frame()) == count
        assert isinstance(record.plot(), Figure)
        assert record._repr_html_().count('class="wb-run ') == count
    speed, memory = comparison.plot().axes
    assert speed.get_xlim()[0] == memory.get_xlim()[0] == 0
    assert {"2.0×\nextrapolated", "failed"} <= {text.get_text() for text in speed.texts}
    assert "cache (extrapolated)" in str(comparison)


@pytest.mark.quick
def test_a_page_says_a_warning_once_whatever_its_figures():
    parts = [
        Rendered(Section("", "Words."), "", warnings=[f"Others used {share}% of it."])
        for share in (54, 72)
    ]
    assert str(outputs.bundles(parts, "")).count("Others used") == 1
