"""TensorBoard where only Jupyter's own address can be reached, as under JupyterHub."""

import pytest
from playwright.sync_api import expect

from tests import helpers
from tests.panel import lab

CELL = f"""{helpers.PRELUDE}import workbench as wb
print("growth", os.environ["TF_FORCE_GPU_ALLOW_GROWTH"])
os.environ["JUPYTERHUB_SERVICE_PREFIX"] = "/"
bench = wb.Workbench(small(), x, y)
bench.profile()
bench.tensorboard()
bench"""


@pytest.mark.long
@pytest.mark.timeout(600)
def test_tensorboard_shows_in_the_cell_and_in_the_panel(page, tmp_path):
    lab.write_notebook(tmp_path / "lessons" / "01-tour.ipynb", [CELL])
    page.set_viewport_size({"width": 1280, "height": 3000})
    with lab.jupyterlab(tmp_path) as server:
        lab.open_first_notebook(page, server)
        lab.run_cell(page, "wb.Workbench")
        panel = page.locator(".wb-panel")
        lab.open_tab(panel, "Diagnose")
        for _ in range(2):
            panel.get_by_role("button", name="Open in TensorBoard").click()
            expect(panel.locator("iframe")).to_have_count(1, timeout=60_000)
        for frame in (page.locator("iframe").first, panel.locator("iframe")):
            expect(frame.content_frame.locator("body")).to_contain_text(
                "TensorBoard", timeout=60_000
            )
            assert frame.evaluate("frame => frame.src").startswith(f"{server['url']}proxy/")
        expect(page.locator(".jp-OutputArea").first).to_contain_text("growth true")
        lab.screenshot(page, "tensorboard")
