import dataclasses

import pytest
from matplotlib.figure import Figure

import workbench as wb
from tests.helpers import SNAPSHOT, made_up_comparison, made_up_trial
from workbench.questions.compare.view import rows, summary
from workbench.views import canvas, wording

HOSTILE = "<img src=x onerror=alert(1)> $\\frac{$ \x1b[2J"


@pytest.mark.parametrize(
    ("trial", "sentence"),
    [
        (
            made_up_trial(2.9, "faster", {"batch_size": 256, "xla": True}, peak_host_memory=540_000_000, startup=11.0),
            "Batch 256 + XLA is 2.9× faster (2.7 to 3.1) and takes 140 MB more. "
            "Compiling takes 10.0 s more, repaid after 60 steps.",
        ),
        (
            made_up_trial(0.5, "slower", {"strategy": "mirrored", "batch_size": 32}, provenance="emulated"),
            "Mirrored is slower, at 0.50× the speed (0.47 to 0.54) and takes about the same memory. (Emulated.)",
        ),
        (
            made_up_trial(1.0, "inconclusive", {"xla": True}, ignored={"xla": "no way"}),
            "XLA shows no clear difference (1.00×, 0.93 to 1.07) and takes about the same memory. "
            "xla had no effect: no way.",
        ),
        (made_up_trial(knobs={"cache": True}, status="timeout", message="Why."), "Cache timed out. Why."),
    ],
)
@pytest.mark.quick
def test_the_sentence(trial, sentence):
    assert summary([made_up_comparison(trial)]) == sentence


@pytest.mark.parametrize(("value", "words"), [(12345, "12,300"), (387.2, "387"), (1.234, "1.23"), (0.05, "0.0500")])
@pytest.mark.quick
def test_rates_have_three_digits(value, words):
    assert wording.rate(value) == words


@pytest.mark.quick
def test_runs_join_one_baseline_through_their_speedups():
    earlier = made_up_comparison(made_up_trial(2.0, "faster", {"xla": True}))
    later = made_up_comparison(made_up_trial(3.0, "faster", {"cache": True}, throughput=1500.0), throughput=500.0)
    assert [(row.label, row.throughput) for row in rows([earlier, later])] == [
        ("as written", 500),
        ("XLA", 1000),
        ("cache", 1500),
    ]
    assert wb.Results([earlier, later]).to_frame()["throughput"].tolist() == [1000, 2000, 500, 1500]


@pytest.mark.quick
def test_every_record_has_a_table_a_plot_and_a_display():
    failed = made_up_trial(knobs={"xla": True}, status="failed", throughput=None, peak_host_memory=None)
    failed = dataclasses.replace(failed, speedup=None)
    comparison = made_up_comparison(made_up_trial(2.0, "faster", {"cache": True}, provenance="extrapolated"), failed)
    for record, count in [(comparison, 3), (failed, 1), (wb.Results([comparison]), 3), (wb.Results([]), 0)]:
        assert len(record.to_frame()) == count
        assert isinstance(record.plot(), Figure)
        assert record._repr_html_().count('class="wb-run ') == count
    speed, memory = comparison.plot().axes
    assert speed.get_xlim()[0] == memory.get_xlim()[0] == 0
    assert {"2.0× extrapolated", "failed"} <= {text.get_text() for text in speed.texts}
    assert "cache (extrapolated)" in str(comparison)


def test_text_stays_text_and_the_report_needs_no_network(tmp_path, browser):
    snapshot = dataclasses.replace(SNAPSHOT, name=HOSTILE)
    trial = made_up_trial(2.0, "faster", {"xla": True}, ignored={HOSTILE: HOSTILE}, notes=[HOSTILE])
    comparison = made_up_comparison(trial, snapshot=snapshot)
    assert canvas.png(comparison.plot()).startswith(b"\x89PNG")
    assert "\x1b" not in str(comparison)

    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(wb.Results([comparison]).report(tmp_path / "report.html").as_uri())
    assert page.inner_text("body").count("<img src=x onerror=alert(1)>") >= 3
    assert page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth > 0)") == [True]
    assert [url for url in requests if not url.startswith(("file:", "data:"))] == []
