"""A teacher replays two machines' results by keyboard, in a kernel without TensorFlow."""

import dataclasses

from playwright.sync_api import expect

import workbench as wb
from tests import helpers
from tests.panel import lab

HOSTILE = "<img src=x> $x^2$"
CELL = """import sys
sys.modules["tensorflow"] = sys.modules["keras"] = None
import workbench as wb
wb.replay("laptop.json", "server.json")"""


def test_results_stay_hidden_until_they_are_revealed(shared_lab, page, tmp_path):
    notebook = lab.write_notebook(shared_lab.notebooks / "replay.ipynb", [CELL])
    trials = [
        helpers.made_up_trial(2.0, "faster", {"batch_size": 64}),
        helpers.made_up_trial(0.5, "slower", {"xla": True}),
    ]
    laptop = helpers.made_up_comparison(*trials)
    saved = wb.load(helpers.ROOT / "tests" / "results" / "version-1-answers.json").results
    profile = next(result for result in saved if result.kind == "profile")
    layers = [dataclasses.replace(layer, name=HOSTILE + layer.name) for layer in profile.layers]
    machine = dataclasses.replace(helpers.MACHINE, processor=HOSTILE, gpus=["A big GPU"])
    wb.Results([laptop]).save(notebook.with_name("laptop.json"))
    elsewhere = [laptop, dataclasses.replace(profile, layers=layers)]
    wb.Results([dataclasses.replace(each, machine=machine) for each in elsewhere]).save(
        notebook.with_name("server.json")
    )

    page.set_viewport_size({"width": 1280, "height": 1400})
    shared_lab.open(page, notebook, "JupyterLab Dark")  # with a kernel of its own
    lab.run_cell(page, "wb.replay")
    panel = page.locator(".wb-replay")
    expect(panel).to_contain_text("Recorded on cpu, 2 CPU cores, no GPU")
    expect(panel.locator(".wb-quiz-item")).to_have_count(2)
    assert "2.0×" not in page.content()
    lab.screenshot(panel, "Replay, hidden")

    def press(button, within=panel):
        within.get_by_role("button", name=button, exact=True).focus()
        page.keyboard.press("Enter")

    for item in panel.locator(".wb-quiz-item").all():
        press("faster", item)
        expect(item.locator(".mod-active")).to_have_text("faster")
        expect(item.locator(".mod-active")).to_have_css("background-color", "rgb(0, 114, 178)")
    lab.screenshot(panel, "Replay, guessed")
    press("Reveal")
    expect(panel).to_contain_text("Batch 64 is 2.0× faster")
    expect(panel.locator(".wb-mark")).to_have_text(
        ["✓ Measured: faster.", "✗ Measured: slower. The guess was: faster."]
    )
    lab.screenshot(panel, "Replay, revealed")

    press("Next")
    expect(panel).to_contain_text(f"Recorded on {HOSTILE}, 2 CPU cores, A big GPU")
    expect(panel.locator("img")).to_have_count(0)
    page.keyboard.press("Enter")  # the focus has stayed
    expect(panel.locator(".wb-quiz-item button").first).to_contain_text(HOSTILE)
    assert panel.locator("img, .MathJax, mjx-container").count() == 0
    press("Next")
    expect(panel).to_contain_text("Which gains hold on every machine?")
    press("Reveal")
    expect(panel).to_contain_text("Faster on all 2 machines: batch 64.")
    lab.screenshot(panel, "Replay, side by side")

    lab.save(page, notebook, "Faster on all")
    assert "The profiler saw" not in notebook.read_text()
    exported = lab.export_from_menu(page, notebook, tmp_path / "exported.html", sanitize=False)
    sanitized = lab.export_from_menu(page, notebook, tmp_path / "sanitized.html", sanitize=True)

    lab.open_offline(page, exported)
    expect(page.locator(".wb-answer:visible")).to_have_count(2)
    assert page.inner_text("body").count("2 results still hidden") == 1
    lab.open_offline(page, sanitized)
    lab.screenshot(page, "Replay, sanitized")
    text = page.locator(".jp-OutputArea").inner_text()
    assert (text.count("Batch 64 is 2.0× faster"), "base64" in text, "<style>" in text) == (
        1,
        False,
        False,
    )
    assert lab.plots_in(page) == [True, True]
