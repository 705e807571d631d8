"""`%%workbench`, in a real kernel and in JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests import helpers
from tests.capture import loops
from tests.panel import lab

CELL = """\
%env NOTE=1
model = small()  # a comment
train = rows.batch(8)
try:
    model.fit(train, epochs=3)
except Exception:
    print("caught")
print("went on")
"""
AWAITING = """\
import asyncio
from __future__ import annotations
async def load(size: Unknown):
    await asyncio.sleep(0.01)
    return rows.batch(size)
train, = await asyncio.gather(load(16))
model = small()
model.fit(train)
"""


def test_a_cell_runs_up_to_its_fit_and_comes_back_changed(start_kernel, tmp_path):
    with start_kernel(tmp_path) as kernel:
        kernel.run("%load_ext workbench\nimport sys, workbench as wb\nassert 'tensorflow' not in sys.modules")
        importing = kernel.run(f"%%workbench first\n{helpers.PRELUDE}small().fit(x, y)")
        kernel.run("first.panel().stop(); real = keras.Model.fit, tf.data.Dataset.__iter__")
        printed = importing + kernel.run(f"%%workbench bench\n{CELL}")
        assert "caught" not in printed and "went on" not in printed
        kernel.run("bench.panel().wait(); assert bench.results[0].baseline.job.epochs == 3 and bench.model is model")
        kernel.run(
            "assert real == (keras.Model.fit, tf.data.Dataset.__iter__) and not model.optimizer.iterations.numpy()"
        )
        code = kernel.run("print(bench.code(wb.Config(batch_size=64)), end='')")
        checked, _, cell = code.partition("\n")
        assert checked.startswith("# Checked on the snapshot")
        assert cell == "# In the place of cell 4:\n" + CELL.replace("batch(8)", "batch(64)")
        assert "went on" in kernel.run(code)
        refusal = kernel.client.execute_interactive("%%workbench\nsmall()", timeout=200)["content"]
        assert [line.partition(" model.fit")[0] for line in refusal["traceback"]] == [
            "WorkloadError: The cell ended without calling"
        ]

        kernel.run(f"%%workbench waited\n{AWAITING}")
        kernel.run("waited.panel().stop(); assert waited.model is model and waited._session.written.batch_size == 16")
        kernel.run("def later(a: Unknown): ...\nawait asyncio.sleep(0)")

        def shown(cell):
            outputs = []
            kernel.client.execute_interactive(cell, timeout=200, output_hook=outputs.append)
            contents = [each["content"] for each in outputs if each["msg_type"] != "update_display_data"]
            return "".join(each.get("text") or each.get("data", {}).get("text/html", "") for each in contents)

        kernel.run("bench._session.gpu_warning = lambda _: 'The GPU is asleep.'")
        assert shown("found = bench.compare(effort=0.1)\nfound").count("The GPU is asleep.") == 1
        assert shown("found").count("The GPU is asleep.") == 1


@pytest.mark.timeout(600)
def test_a_loop_in_the_panel(browser, tmp_path):
    lab.write_first_notebook(
        tmp_path, f"%load_ext workbench\n{helpers.PRELUDE}{loops.WITH_A_STEP}", f"%%workbench{loops.EPOCHS}"
    )
    page = browser.new_page(viewport={"width": 1280, "height": 1400})
    page.set_default_timeout(120_000)
    expect.set_options(timeout=120_000)
    panel = page.locator(".wb-panel")
    with lab.jupyterlab(tmp_path, short_bursts=True) as server:
        lab.open_first_notebook(page, server)
        lab.run_cell(page, "%load_ext")
        for number in (2, 3):
            lab.run_cell(page, "%%workbench")
            expect(page.locator(".jp-CodeCell").last.locator(".jp-InputPrompt")).to_contain_text(f"[{number}]")
            expect(panel).to_contain_text("As written, the model trains")
        expect(panel.get_by_label("Strategy")).to_be_disabled()
        panel.get_by_role("button", name="More knobs").click()
        panel.get_by_label("Eager").uncheck()
        expect(panel.locator("tr.wb-run").last).to_contain_text("faster")
        expect(panel.get_by_role("button", name="Stop")).to_be_disabled()
        lab.screenshot(panel, "loop")
        panel.get_by_role("button", name="Show code").click()
        expect(panel.locator(".wb-tab-run")).to_contain_text("@tf.function")
        lab.screenshot(panel, "loop-code")
        expect(lab.open_tab(panel, "Train").get_by_role("button", name="Train")).to_be_disabled()
        expect(lab.open_tab(panel, "Scale")).to_contain_text("a loop must be rewritten for a strategy")
        lab.screenshot(panel, "loop-scale")
