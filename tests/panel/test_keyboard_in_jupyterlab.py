"""The panel without a mouse, on a laptop's screen."""

import pytest
from playwright.sync_api import expect

from tests import helpers
from tests.panel import lab

CELL = helpers.PRELUDE + "import workbench as wb\nwb.Workbench(small(optimizer='adam'), rows.batch(8))"


@pytest.mark.timeout(600)
def test_from_a_knob_to_its_code(browser, tmp_path):
    notebook = lab.write_first_notebook(tmp_path, CELL)
    page = browser.new_page(viewport={"width": 1280, "height": 720})
    page.set_default_timeout(120_000)
    panel, press = page.locator(".wb-panel"), page.keyboard.press

    def tab_to(control):
        for _ in range(30):
            press("Tab")
            if control.evaluate("control => control === document.activeElement"):
                expect(control).to_have_css("outline-width", "2px", timeout=5000)
                expect(control).to_be_in_viewport(timeout=5000)
                return
        pytest.fail(f"Tab does not reach {control}")

    with lab.jupyterlab(tmp_path, short_bursts=True) as server:
        lab.open_first_notebook(page, server)
        lab.run_cell(page, "wb.Workbench")
        expect(panel).to_contain_text("As written, the model trains", timeout=120_000)

        tab_to(batch := panel.get_by_label("Batch size", exact=True))
        press("ArrowDown")
        expect(batch).not_to_have_value("8 (yours)", timeout=5000)
        page.keyboard.type("64")
        tab_to(prefetch := panel.get_by_label("Prefetch"))
        page.keyboard.type("auto")
        expect(prefetch).to_have_value("auto", timeout=5000)
        expect(page.locator(".jp-Cell")).to_have_count(1, timeout=5000)  # to JupyterLab, "a" adds a cell
        expect(panel.locator("tr.wb-run").last).to_contain_text("batch 64 + prefetch auto", timeout=120_000)
        expect(panel.get_by_role("button", name="Stop")).to_be_disabled(timeout=120_000)
        lab.screenshot(page, "keyboard")
        press("Control+s")
        assert helpers.eventually(lambda: "batch 64 + prefetch auto" in notebook.read_text())

        tab_to(panel.get_by_role("tab", name="Compare"))
        for key in ["ArrowRight"] * 5 + ["Enter"]:
            press(key)
        expect(panel.get_by_role("button", name="Train", exact=True)).to_be_visible(timeout=5000)
        for key in ["ArrowLeft"] * 5 + ["Enter"]:
            press(key)
        expect(write := panel.get_by_role("button", name="Show code")).to_be_visible(timeout=5000)
        tab_to(write)
        press("Enter")
        expect(panel.locator(".wb-tab-run")).to_contain_text(".batch(64)", timeout=120_000)
