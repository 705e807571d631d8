"""A typed count and a sweep on a small dark screen; then a reload of the page, and a restart of the kernel."""

import re

import pytest
from playwright.sync_api import expect

from tests import helpers
from tests.panel import lab

expect.set_options(timeout=120_000)

# A step costs 8 ms, and each example 0.5 ms, so larger batches gain less and less.
CELLS = (
    helpers.PRELUDE
    + """
def load(a, b):
    slow = tf.numpy_function(lambda a: time.sleep(0.008 + len(a) / 2000) or a, [a], tf.float32)
    return tf.ensure_shape(slow, [None, 4]), b
import workbench as wb
bench = wb.Workbench(small(), rows.repeat(20).batch(16).map(load), epochs=30)
bench""",
    "bench.results[-1]  # the sweep",
    "bench.results[-1].plot()",
    "bench  # again",
)


@pytest.mark.timeout(900)
@pytest.mark.long
def test_curves_survive_and_a_cut_off_panel_says_so(browser, tmp_path):
    notebook = lab.write_first_notebook(tmp_path, *CELLS)
    page = browser.new_page(viewport={"width": 1024, "height": 3000})
    page.set_default_timeout(120_000)
    panel = page.locator(".wb-panel").first
    rows, stop, says = (
        panel.locator("tr.wb-run"),
        panel.get_by_role("button", name="Stop"),
        panel.locator(".wb-says"),
    )

    def save(words):
        page.keyboard.press("Control+s")
        assert helpers.eventually(lambda: words in notebook.read_text())

    with lab.jupyterlab(tmp_path, "JupyterLab Dark", short_bursts=True) as server:
        lab.open_first_notebook(page, server)
        lab.run_cell(page, "wb.Workbench")
        expect(panel.locator(".wb-heading")).to_contain_text("as written, 30 epochs take about")

        panel.locator(".wb-knob-batch_size select").select_option(label="other…")
        typed = panel.locator(".wb-other-batch_size input")
        typed.fill("many")
        typed.press("Enter")
        expect(panel).to_contain_text("Batch size must be")
        typed.fill("100")
        typed.press("Enter")
        expect(says).to_contain_text(re.compile("Batch 100 is .* faster"))
        expect(typed).to_be_hidden()
        expect(stop).to_be_disabled()

        panel.get_by_role("button", name="Sweep").click()
        expect(says).to_contain_text(re.compile("Throughput levels off at batch (64|128|256|512):"))
        expect(stop).to_be_disabled()
        chart = panel.locator(".wb-chart img")
        expect(chart).to_have_attribute("alt", re.compile("^Curves"))
        expect(chart).to_have_css("filter", re.compile("invert"))
        assert lab.cut_off(panel) == []
        lab.screenshot(panel, "Sweep")
        panel.get_by_label("Chosen run").select_option(index=0)
        expect(chart).to_have_attribute("alt", re.compile("^Bars"))
        lab.run_cell(page, "# the sweep")
        expect(page.locator(".jp-RenderedImage img:visible")).to_have_css(
            "filter", re.compile("invert")
        )
        lab.screenshot(page.locator(".jp-Cell").nth(1), "Sweep, as a result")
        lab.run_cell(page, ".plot()")
        expect(page.locator(".jp-Cell").nth(2).locator("img")).to_have_css(
            "filter", re.compile("invert")
        )
        page.set_viewport_size({"width": 820, "height": 3000})
        page.wait_for_function("document.querySelector('.wb-panel').offsetWidth < 500")
        assert chart.bounding_box()["width"] >= 600  # its smallest letters are then over 8 px high
        page.set_viewport_size({"width": 1024, "height": 3000})
        expect(panel.locator(".wb-unsaved")).to_be_hidden()
        save("levels off at")

        page.reload()
        count = len(re.findall("wb-run wb-", notebook.read_text()))
        expect(says).to_contain_text("Batch 100")
        expect(panel.locator(".wb-unsaved")).to_be_hidden()
        panel.locator(".wb-knob-batch_size select").select_option(label="64")
        panel.locator(".wb-knob-prefetch select").select_option(label="2")
        expect(panel.locator(".wb-unsaved")).to_contain_text("run bench in a new cell")
        expect(panel.locator(".wb-unsaved")).to_be_visible()
        expect(stop).to_be_disabled()
        lab.screenshot(panel, "Reloaded")
        lab.run_cell(page, "# again")
        expect(panel.locator(".wb-unsaved")).to_be_hidden()
        save("batch 64 + prefetch 2")
        assert len(re.findall("wb-run wb-", notebook.read_text())) > count

        count = rows.count()
        panel.get_by_role("button", name="Sweep").click()
        expect(says).to_contain_text("Measuring")
        page.get_by_role("menuitem", name="Kernel").click()
        page.locator(".lm-Menu-item[data-command='kernelmenu:restart']").click()
        page.locator(".jp-Dialog .jp-mod-accept").click()
        expect(panel.locator(".wb-orphaned")).to_be_visible()
        expect(says).to_be_hidden()
        expect(page.locator(".jp-Cell").last.locator("tr.wb-run:visible")).to_have_count(count + 1)
        lab.screenshot(page.locator(".jp-Cell").last, "Restarted")
        sanitized = lab.export_from_menu(page, tmp_path / "sanitized.html", sanitize=True)

    lab.open_offline(page, sanitized)
    # Bars and curves of each panel, and the result's curves twice.
    assert lab.plots_in(page) == [True] * 6
    lab.screenshot(page.locator("body"), "Sweep, exported")
    page.close()
