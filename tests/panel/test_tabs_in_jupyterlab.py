"""From a cause to its fix, its proof and its code, in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests import helpers
from tests.panel import lab

expect.set_options(timeout=180_000)

CELL = (
    helpers.PRELUDE
    + """
def load(a, b):
    return tf.ensure_shape(tf.numpy_function(lambda a: time.sleep(0.004) or a, [a], tf.float32), [4]), b
train = rows.shuffle(256).map(load).batch(8)
model = small(optimizer="adam")
import workbench as wb
bench = wb.Workbench(model, train, validation_data=(x * 0.99, y), epochs=2)
bench"""
)


@pytest.mark.timeout(1500)
def test_every_tab(browser, tmp_path):
    notebook = lab.write_first_notebook(tmp_path, CELL)
    page = browser.new_page(viewport={"width": 1280, "height": 3400})
    page.set_default_timeout(120_000)
    with lab.jupyterlab(tmp_path, short_bursts=True) as server:
        lab.open_first_notebook(page, server)
        lab.run_cell(page, "wb.Workbench")
        panel = page.locator(".wb-panel")
        expect(panel.locator(".wb-says")).to_contain_text("As written, the model trains")

        def open_tab(title):
            panel.locator(".lm-TabBar-tab, .p-TabBar-tab", has_text=title).click()
            return panel.locator(f".wb-tab-{title.lower()}")

        def press(label, exact=True):
            panel.get_by_role("button", name=label, exact=exact).click()

        def expect_answer(title, words, pictures=1):
            tab = panel.locator(f".wb-tab-{title.lower()}")
            expect(tab).to_contain_text(words)
            expect(panel.get_by_role("button", name="Stop")).to_be_disabled()
            assert tab.locator("img").evaluate_all("all => all.map(i => i.naturalWidth > 500)") == [True] * pictures
            assert lab.cut_off(panel) == []
            lab.screenshot(panel, title)

        tab = open_tab("Diagnose")
        press("Diagnose")
        expect_answer("Diagnose", "the map `load` (cell 1, line 16)")
        tab.get_by_label("Epochs").fill("300")
        press("Estimate")
        expect_answer("Diagnose", "300 epochs would take about", pictures=2)
        tab.get_by_role("button", name="Apply parallel map 8").first.click()
        expect(panel.locator(".wb-knob-parallel_map select")).to_have_value("8")
        expect(panel.locator(".wb-says")).to_contain_text("faster")
        press("More knobs", exact=False)
        expect(panel.locator(".wb-knob-cache")).to_be_visible()
        expect(panel.locator("img.wb-chart")).to_be_visible()
        assert lab.cut_off(panel) == []
        lab.screenshot(panel, "Compare")
        press("More knobs", exact=False)

        press("Still learns?")
        expect_answer("Check", "on 256 examples of validation data")
        open_tab("Compare")
        press("Show code")
        expect_answer("Code", "num_parallel_calls=8", pictures=0)

        tab = open_tab("Profile")
        press("Profile")
        expect_answer("Profile", "The profiler saw")
        press("Open in TensorBoard")
        assert tab.locator("a").get_attribute("href").startswith("http://127.0.0.1:")

        open_tab("Tune").get_by_label("Budget").fill("50 s")
        press("Tune")
        expect_answer("Tune", "of a budget of 50 s")

        open_tab("Debug")
        press("Debug")
        expect_answer("Debug", "Found no NaN")
        press("What fits?")
        expect_answer("Debug", "The largest batch", pictures=2)

        tab = open_tab("Scale")
        tab.get_by_label("Replicas").fill("two")
        press("Scale")
        expect(tab).to_contain_text("replicas must be a whole number")
        tab.get_by_label("Replicas").fill("1, 2")
        tab.get_by_label("Link (Mbit/s)").fill("10")
        press("Scale")
        expect_answer("Scale", "over an emulated 10 Mbit/s multicast link")
        tab.get_by_label("Pins").fill("dense_1@CPU:1")
        press("Placement")
        expect_answer("Scale", "The step runs on 2 devices", pictures=2)
        tab.get_by_label("Checkpoints").fill("kept")
        press("Train")
        expect_answer("Scale", "It wrote 2 checkpoints", pictures=3)
        expect(tab.locator(".wb-answer").first).to_contain_text("After 2 epochs")

        open_tab("Inference")
        press("Compress")
        expect_answer("Inference", "Ship ")
        press("Save")
        expect_answer("Inference", "To run it")

        assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0
        page.keyboard.press("Control+s")
        assert helpers.eventually(lambda: "Ship " in notebook.read_text())
        from_menu = lab.export_from_menu(page, tmp_path / "from-menu.html", sanitize=False)
        sanitized = lab.export_from_menu(page, tmp_path / "sanitized.html", sanitize=True)

    for exported in (from_menu, lab.export_with_nbconvert(notebook)):
        lab.open_offline(page, exported)
        expect(page.locator(".wb-answer:visible")).to_have_count(12)
        pictures = page.locator(".wb img:visible").evaluate_all("all => all.map(i => i.naturalWidth > 500)")
        assert pictures == [True] * 12  # the comparison's, and one for each answer but the code
    sentences = page.locator(".wb-answer .wb-sentence:visible").all_inner_texts()
    lab.open_offline(page, sanitized)
    assert [each for each in sentences if each not in page.locator(".jp-OutputArea").inner_text()] == []
