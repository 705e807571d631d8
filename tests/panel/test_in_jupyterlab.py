"""The main job from end to end: the first notebook, in a real JupyterLab, in Chromium."""

import urllib.error
import urllib.request

import psutil
import pytest
from playwright.sync_api import expect

from tests import helpers
from tests.panel import lab

expect.set_options(timeout=180_000)


def workers_under(server):
    """JupyterLab's children are kernels, theirs are servers, and theirs are workers."""
    kernels = psutil.Process(server["pid"]).children()
    return helpers.alive(
        [worker for kernel in kernels for child in kernel.children() for worker in child.children()]
    )


def verdicts_for(speedup, interval):
    """Those that the manual's rule allows for a row's numbers, which are rounded to their last digit."""
    low, high = map(float, interval.split(" to "))
    assert low <= float(speedup.removesuffix("×")) <= high
    error = 0.5 * 10 ** -len(interval.partition(" to ")[0].partition(".")[2])

    def verdict(low, high):
        if low > 1.02 or high < 0.98:
            return "faster" if low > 1.02 else "slower"
        return "same" if low >= 0.95 and high <= 1.05 else "inconclusive"

    return {
        verdict(low + one, high + other)
        for one in (-error, 0, error)
        for other in (-error, 0, error)
    }


@pytest.mark.timeout(900)
def test_the_first_notebook(browser, tmp_path):
    page = browser.new_page(viewport={"width": 1280, "height": 1700})
    page.set_default_timeout(120_000)
    with lab.jupyterlab(tmp_path, short_bursts=True) as server:
        assert server["hostname"] == "127.0.0.1"
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(server["url"] + "api/contents")

        lab.open_first_notebook(page, server)
        lab.run_cell(page, "wb.example")
        panel = page.locator(".wb-panel")
        rows, stop = panel.locator("tr.wb-run"), panel.get_by_role("button", name="Stop")
        expect(panel.locator(".wb-says")).to_contain_text("As written, the model trains")

        charts = set()

        def choose(knob, label):
            panel.locator(f".wb-knob-{knob} select").select_option(label=label)

        def expect_measured(setting, count):
            expect(rows).to_have_count(count)
            expect(stop).to_be_disabled()
            name, speed, speedup, interval, verdict, peak, *_ = rows.last.locator(
                "td"
            ).all_inner_texts()
            assert all(part in name for part in setting.split(" + "))
            assert len(name) < 60
            assert float(speed.replace(",", "")) > 0
            assert (speedup[-1], " to " in interval, peak[-2:]) == ("×", True, "MB")
            assert verdict in verdicts_for(speedup, interval), (speedup, interval, verdict)
            page.wait_for_function("document.querySelector('.wb-chart img')?.naturalWidth > 500")
            charts.add(panel.locator(".wb-chart img").screenshot())
            assert len(charts) == count - 1

        # The changes add up, as a user's do.
        choose("batch_size", "256")
        expect_measured("batch 256", 2)
        choose("prefetch", "auto")
        choose("parallel_map", "auto")
        expect_measured("prefetch auto + parallel map auto", 3)
        choose("precision", "mixed_float16")
        expect_measured("mixed float16", 4)
        choose("precision", "float32 (yours)")
        panel.get_by_label("XLA").check()
        expect_measured("XLA", 5)
        choose("strategy", "mirrored")
        expect_measured("mirrored + (emulated)", 6)
        expect(panel).to_contain_text("XLA had no effect")

        choose("batch_size", "2048")
        expect(rows).to_have_count(7)
        lab.run_cell(page, "results so far")
        expect(page.locator(".jp-OutputArea-output", has_text="6 results so far")).to_be_visible()
        expect(stop).to_be_enabled()
        assert workers_under(server)
        stop.click()
        expect(stop).to_be_disabled()
        assert workers_under(server) == []
        expect(rows.last).to_contain_text("cancelled")

        panel.get_by_role("button", name="Export report").click()
        expect(panel).to_contain_text("Wrote workbench-report.html")
        assert "batch 256" in (tmp_path / "lessons" / "workbench-report.html").read_text()
        assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0
        assert page.locator("table.wb-runs:visible").count() == 1  # the still form is hidden
        assert lab.plots_in(page.locator(".jp-OutputArea")) == [True]

        notebook = tmp_path / "lessons" / "01-tour.ipynb"
        page.keyboard.press("Control+s")
        assert helpers.eventually(lambda: "wb-run wb-cancelled" in notebook.read_text())

    lab.open_offline(page, lab.export_with_nbconvert(notebook))
    expect(page.locator("tr.wb-run:visible")).to_have_count(7)
    assert lab.plots_in(page.locator(".jp-OutputArea")) == [True]
