"""A script's timeline in the Diagnose tab of a real JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests import helpers
from tests.panel import lab

SCRIPT = """
time.sleep(2)  # <b>loading</b> $x$
model = small()
for _ in range(50):
    model.train_on_batch(x, y)
model.evaluate(x, y, verbose=0)
"""


@pytest.mark.timeout(900)
def test_a_script_without_a_step_gets_its_timeline(open_notebook, shared_lab, page, tmp_path):
    script = helpers.script(tmp_path, SCRIPT)
    cell = f"import workbench as wb\nbench = wb.Workbench.from_script({str(script)!r})\nbench"
    open_notebook(cell, size=(1024, 2400))
    lab.run_cell(page, "wb.Workbench")
    panel = page.locator(".wb-panel")
    tab = panel.locator(".wb-tab-diagnose")

    def press(label):
        panel.get_by_role("button", name=label, exact=True).click()

    def expect_timeline():
        lab.wait_for_text(tab, "train.py takes about")
        lab.wait_until_idle(panel)
        assert lab.plots_in(tab) == [True]
        assert "<b>loading</b> $x$" in tab.inner_text()

    expect(panel.get_by_role("button", name="Estimate", exact=True)).to_be_disabled()
    press("Timeline")
    expect_timeline()
    assert lab.cut_off(panel) == []
    lab.screenshot(panel, "Timeline")

    shared_lab.run("short.hold('Timeline', 'timing train.py')")
    press("Timeline")
    expect(panel.locator(".wb-status")).to_contain_text("timing train.py")
    press("Stop")
    lab.wait_for_text(tab, "Stopped before it finished")
    assert "train.py takes about" in tab.inner_text()
