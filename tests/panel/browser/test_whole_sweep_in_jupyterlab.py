"""A typed count and a sweep on a small dark screen, then a reload and a restart.

This file's name sorts last, since the next test would have to import TensorFlow again.
"""

import re

from playwright.sync_api import expect

from tests import helpers
from tests.panel import lab

# An example costs 1 ms, and a step at least 30 ms, so the throughput is level from batch 32 on.
CELLS = (
    helpers.PRELUDE
    + """
def load(a, b):
    slow = tf.numpy_function(lambda a: time.sleep(max(30, len(a)) / 1000) or a, [a], tf.float32)
    return tf.ensure_shape(slow, [None, 4]), b
import workbench as wb
bench = wb.Workbench(small(), rows.repeat(20).batch(16).map(load), epochs=30)
bench""",
    "bench.results[-1]  # the sweep",
    "bench.results[-1].plot()",
    "bench  # again",
)


def test_curves_survive_and_a_cut_off_panel_says_so(open_notebook, shared_lab, page, tmp_path):
    notebook = open_notebook(*CELLS, size=(1024, 3000), theme="JupyterLab Dark")
    panel = page.locator(".wb-panel").first
    rows = panel.locator("tr.wb-run")
    says = panel.locator(".wb-says")
    lab.run_cell(page, "wb.Workbench")
    expect(panel.locator(".wb-heading")).to_contain_text("as written, 30 epochs take about")

    panel.locator(".wb-knob-batch_size select").select_option(label="other…")
    typed = panel.locator(".wb-other-batch_size input")
    typed.fill("many")
    typed.press("Enter")
    expect(panel).to_contain_text("Batch size must be")
    shared_lab.run("del short.efforts['Run']")
    typed.fill("100")
    typed.press("Enter")
    expect(says).to_contain_text(re.compile("Batch 100 is .* faster"))
    expect(typed).to_be_hidden()
    lab.wait_until_idle(panel)

    panel.get_by_role("button", name="Sweep").click()
    expect(says).to_contain_text(re.compile("Throughput levels off at batch (32|64|128|256|512):"))
    lab.wait_until_idle(panel)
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
    lab.save(page, notebook, "levels off at")

    page.reload()
    count = len(re.findall("wb-run wb-", notebook.read_text()))
    expect(says).to_contain_text("Batch 100")
    expect(panel.locator(".wb-unsaved")).to_be_hidden()
    shared_lab.run("short.reset(); short.hold('Sweep')")
    lab.choose(panel, "batch_size", "32")
    lab.choose(panel, "prefetch", "2")
    expect(rows.last).to_contain_text("batch 32 + prefetch 2")
    expect(panel.locator(".wb-unsaved")).to_contain_text("run bench in a new cell")
    expect(panel.locator(".wb-unsaved")).to_be_visible()
    lab.wait_until_idle(panel)
    lab.screenshot(panel, "Reloaded")
    lab.run_cell(page, "# again")
    expect(panel.locator(".wb-unsaved")).to_be_hidden()
    lab.save(page, notebook, "batch 32 + prefetch 2")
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
    sanitized = lab.export_from_menu(page, notebook, tmp_path / "sanitized.html", sanitize=True)
    page.get_by_text("| Idle").wait_for()  # Jupyter cannot stop while a kernel is restarting

    lab.open_offline(page, sanitized)
    # Bars and curves of each panel, and the result's curves twice.
    assert lab.plots_in(page) == [True] * 6
    lab.screenshot(page.locator("body"), "Sweep, exported")
