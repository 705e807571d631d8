"""A recipe in the Tune tab of a real JupyterLab, and its curves under a cell."""

import pytest
from playwright.sync_api import expect

from tests import helpers
from tests.panel import lab

SCRIPT = """
x = np.random.default_rng(0).normal(size=(3000, 4)).astype("float32")
y = (x[:, 0] + x[:, 1] > 0).astype("float32")
model = small(optimizer=keras.optimizers.Adam(3e-4), metrics=["accuracy"])
model.fit(x[:2400], y[:2400], validation_data=(x[2400:], y[2400:]), epochs=25, verbose=0)
"""
# A gap between the classes, so that every row is right after an epoch or two.
LEVELLING = SCRIPT.replace("3e-4", "1e-2").replace("model =", "x[:, 0] += 2 * y - 1\nmodel =")


def opening(tmp_path, text=SCRIPT):
    script = helpers.script(tmp_path, text)
    return f"import workbench as wb\nbench = wb.Workbench.from_script({str(script)!r})\n"


@pytest.mark.long
@pytest.mark.timeout(900)
def test_it_shows_curves_is_stopped_and_goes_on(open_notebook, shared_lab, page, tmp_path):
    notebook = open_notebook(f"{opening(tmp_path)}bench", size=(1024, 2000))
    lab.run_cell(page, "wb.Workbench")
    panel = page.locator(".wb-panel")
    tab = panel.locator(".wb-tab-tune")
    lab.expect_first_number(panel)
    lab.wait_until_idle(panel)
    lab.open_tab(panel, "Tune")

    def press(label):
        panel.get_by_role("button", name=label, exact=True).click()

    shared_lab.run("short.hold('Recipe', 'trying shorter')")
    press("Recipe")
    lab.wait_for_text(panel, "up to 4 times")
    lab.wait_for_text(panel.locator(".wb-status"), "trying shorter")
    assert lab.plots_in(tab) == [True]
    lab.screenshot(panel, "Recipe running")
    press("Stop")
    lab.wait_for_text(tab, "Run it again to go on")
    lab.wait_until_idle(panel)
    assert lab.plots_in(tab) == [True]

    shared_lab.run("short.reset()")
    press("Recipe")
    lab.wait_for_text(tab, "This fit reaches its accuracy")
    lab.wait_until_idle(panel)
    assert "It went on from" in tab.inner_text()
    assert "CosineDecay" in tab.inner_text()
    assert lab.cut_off(panel) == []
    lab.screenshot(panel, "Recipe")

    lab.save(page, notebook, "This fit reaches")
    page.reload()
    lab.open_tab(panel, "Tune")
    lab.wait_for_text(tab, "This fit reaches its accuracy")
    lab.run_cell(page, "wb.Workbench")
    expect(panel).to_have_count(1)
    expect(panel).not_to_contain_text("This fit reaches", timeout=60_000)


@pytest.mark.timeout(900)
def test_a_call_shows_its_curves_and_leaves_only_the_answer(open_notebook, page, tmp_path):
    open_notebook(f"{opening(tmp_path)}bench.recipe()", size=(1024, 1400))
    lab.run_cell(page, "wb.Workbench")
    outputs = page.locator(".jp-OutputArea").last
    expect(outputs.locator("img")).to_have_count(1, timeout=120_000)
    assert "The search took" not in outputs.inner_text()
    lab.wait_for_text(outputs, "The search took")
    expect(outputs.locator("img")).to_have_count(1)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_review_offers_it_where_the_score_has_levelled_off(open_notebook, page, tmp_path):
    open_notebook(f"{opening(tmp_path, LEVELLING)}bench", size=(1024, 2000))
    lab.run_cell(page, "wb.Workbench")
    panel = page.locator(".wb-panel")
    lab.expect_first_number(panel)
    lab.wait_until_idle(panel)
    panel.get_by_role("button", name="Review", exact=True).click()
    offer = panel.get_by_role("button", name="Find a shorter recipe")
    offer.click(timeout=300_000)
    tab = panel.locator(".wb-tab-tune")
    lab.wait_for_text(tab, "The search took")
    lab.wait_until_idle(panel)
    assert tab.is_visible()
    assert "a shorter schedule" in panel.locator(".wb-tab-review").inner_text()
    lab.screenshot(panel, "Recipe after a review")
