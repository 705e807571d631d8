"""A cell that runs again, and two panels in one kernel, in a real JupyterLab."""

from playwright.sync_api import expect

from tests import helpers
from tests.panel import lab

CELLS = (
    helpers.PRELUDE + "import workbench as wb\nfirst = wb.Workbench(small(), x, y)\nfirst",
    "wb.Workbench(small(), x, y, batch_size=64)",
)


def test_a_replaced_panel_ends_its_search_and_another_is_named(open_notebook, shared_lab, page):
    open_notebook(*CELLS, size=(1280, 2400))
    shared_lab.run("short.hold('Tune')")  # so that no search ends by itself
    first = page.locator(".wb-panel").first
    second = page.locator(".wb-panel").nth(1)

    def run_the_cell_and_tune():
        lab.run_cell(page, "first = ")
        expect(first.locator(".wb-tab-tune")).to_be_hidden()
        expect(first.locator(".wb-says")).to_contain_text("As written, the model trains")
        expect(first.get_by_role("button", name="Stop")).to_be_disabled()
        lab.open_tab(first, "Tune")
        first.get_by_role("button", name="Tune", exact=True).dblclick()
        first.get_by_role("button", name="Run", exact=True).click()
        expect(first.locator(".wb-refusal")).to_contain_text("Tune is still running")
        lab.open_tab(first, "Tune")

    run_the_cell_and_tune()
    run_the_cell_and_tune()  # its first number shows that the old search has ended
    lab.run_cell(page, "batch_size=64")
    expect(second.locator(".wb-status")).to_contain_text("waiting for Tune in another panel")
    lab.screenshot(page.locator(".jp-Notebook").first, "Waiting")
    second.get_by_role("button", name="End that run").click()
    expect(second.locator(".wb-says")).to_contain_text("As written, the model trains")
    expect(first.get_by_role("button", name="Stop")).to_be_disabled()

    # A training outlasts its panel, and every panel shows it.
    train = lab.open_tab(first, "Train")
    train.get_by_label("Epochs").fill("1000000")
    first.get_by_role("button", name="Train", exact=True).click()
    expect(second.locator(".wb-status")).to_contain_text("training, epoch")
    lab.run_cell(page, "first = ")
    expect(train).to_contain_text("the model of another Workbench")
    expect(train.locator(".wb-live-loss img")).to_be_visible()
    lab.screenshot(first, "Following")
    first.get_by_role("button", name="Stop").click()
    expect(train).to_contain_text("The model keeps what it learnt")
    first.get_by_role("button", name="Copy its weights to this model").click()
    expect(train).not_to_contain_text("the model of another Workbench")
