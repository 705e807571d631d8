import csv
import dataclasses

import pytest

import workbench as wb
from tests.helpers import ROOT, SNAPSHOT, made_up_comparison, made_up_trial

HOSTILE = "=cmd|' /C calc'!A0 <b>bold</b> $x$ [a](b) | `c`\n# heading"


@pytest.fixture(scope="module")
def results():
    saved = wb.load(ROOT / "tests" / "results" / "version-1-answers.json")
    trial = made_up_trial(knobs={"xla": True}, status="failed", message=HOSTILE)
    comparison = made_up_comparison(
        made_up_trial(2.0, "faster", {"cache": True}),
        trial,
        snapshot=dataclasses.replace(SNAPSHOT, name=HOSTILE),
    )
    return wb.Results([comparison, *saved.results], saved.code)


def test_the_conclusion_comes_first_and_the_page_prints_within_its_margins(
    results, tmp_path, browser
):
    page = browser.new_page(viewport={"width": 673, "height": 900})  # A4 within the margins
    page.goto(results.report(tmp_path / "report.html").as_uri())
    headings = page.locator("h2").all_inner_texts()
    assert (headings[:3], headings[-2:]) == (
        ["Conclusion", "Code to paste", "Comparison"],
        ["Method", "Measured on"],
    )
    assert page.locator("dd").first.inner_text().splitlines()[-1].startswith("Cache is 2.0× faster")
    assert all(
        len(words) > 20
        for words in page.eval_on_selector_all("img", "images => images.map(i => i.alt)")
    )
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") <= 673
    assert page.pdf().startswith(b"%PDF")


@pytest.mark.quick
def test_a_conclusion_gives_the_finding_and_tells_models_apart(results, tmp_path):
    first = next(result for result in results.results if result.kind == "diagnosis")
    second = dataclasses.replace(first, snapshot=dataclasses.replace(SNAPSHOT, name="another"))
    text = wb.Results([first, second]).report(tmp_path / "report.md").read_text()
    one, two = [line for line in text.splitlines() if line.startswith("- **Diagnosis**")]
    assert ("another" in one, "another" in two) == (False, True)
    assert first.findings[0].message in one.replace("\\", "")


def test_markdown_has_its_images_and_text_stays_text(results, tmp_path, browser):
    import mistune

    path = results.report(tmp_path / "my report.md")
    (tmp_path / "page.html").write_text("<meta charset=utf-8>" + mistune.html(path.read_text()))
    page = browser.new_page()
    page.goto((tmp_path / "page.html").as_uri())
    widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    assert (len(widths), min(widths) > 500) == (
        len(list(tmp_path.glob("my report-images/*.png"))),
        True,
    )
    assert page.inner_text("body").count(" ".join(HOSTILE.split())) >= 3
    assert (page.locator("b, a").count(), page.locator("h1").count()) == (0, 1)
    assert page.locator("table").first.locator("tbody tr").count() == 3


@pytest.mark.quick
def test_csv_has_every_result_and_no_formula(results, tmp_path):
    with results.report(tmp_path / "runs.CSV").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["speedup"] for row in rows[:2]] == ["1.0", "2.0"]
    assert rows[2]["message"] == f"'{HOSTILE}"
    assert {row["question"] for row in rows} >= {"comparison", "tuning", "check", "profile"}
    assert not [cell for row in rows for cell in row.values() if cell.startswith(("=", "+", "@"))]


@pytest.mark.quick
def test_another_ending_is_refused(results, tmp_path):
    with pytest.raises(ValueError, match="print the HTML"):
        results.report(tmp_path / "report.pdf")
    assert list(tmp_path.iterdir()) == []
