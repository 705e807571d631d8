"""A model that cannot learn is named before anyone tunes it, in a real JupyterLab."""

import re

import pytest
from playwright.sync_api import expect

from tests import helpers
from tests.panel import lab

expect.set_options(timeout=180_000)

CELL = (
    helpers.PRELUDE
    + """
model = keras.Sequential([keras.Input((4,)), layers.Dense(8, "relu"), layers.Dense(1, "softmax", name="to>p")])
model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
import workbench as wb
bench = wb.Workbench(model, x, y)
bench"""
)


@pytest.mark.timeout(600)
def test_one_line_and_then_its_remedy(browser, tmp_path):
    lab.write_first_notebook(tmp_path, CELL)
    page = browser.new_page(viewport={"width": 1280, "height": 2000})
    page.set_default_timeout(120_000)
    with lab.jupyterlab(tmp_path, short_bursts=True) as server:
        lab.open_first_notebook(page, server)
        lab.run_cell(page, "wb.Workbench")
        panel = page.locator(".wb-panel")
        expect(panel.locator(".wb-fault")).to_contain_text("Before you tune: to>p")
        expect(panel.locator(".wb-says")).to_contain_text("As written, the model trains")
        lab.open_tab(panel, "Debug")
        panel.get_by_role("button", name="Debug", exact=True).click()
        expect(panel.locator(".wb-tab-debug")).to_contain_text("steps each way")
        assert not re.search("`|output_mismatch", panel.inner_text())
        assert lab.cut_off(panel) == []
        lab.screenshot(panel, "Fault")
    page.close()
