import csv
import dataclasses

import pytest

import workbench as wb
from tests.helpers import ROOT, SNAPSHOT, made_up_comparison, made_up_trial

HOSTILE = "=cmd|' /C calc'!A0 <b>bold</b> $x$ [a](b) | `c`\n# heading"


def every_kind_of_result():
    saved = wb.load(ROOT / "tests" / "results" / "version-1-answers.json")
    trial = made_up_trial(knobs={"xla": True}, status="failed", message=HOSTILE)
    comparison = made_up_comparison(
        made_up_trial(2.0, "faster", {"cache": True}),
        trial,
        snapshot=dataclasses.replace(SNAPSHOT, name=HOSTILE),
    )
    return wb.Results([comparison, *saved.results], saved.code)


@pytest.fixture(scope="module")
def results():
    return every_kind_of_result()


@pytest.mark.quick
def test_a_conclusion_gives_the_finding_and_tells_models_apart(results, tmp_path):
    first = next(result for result in results.results if result.kind == "diagnosis")
    second = dataclasses.replace(first, snapshot=dataclasses.replace(SNAPSHOT, name="another"))
    text = wb.Results([first, second]).report(tmp_path / "report.md").read_text()
    one, two = [line for line in text.splitlines() if line.startswith("- **Diagnosis**")]
    assert ("another" in one, "another" in two) == (False, True)
    assert first.findings[0].message in one.replace("\\", "")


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
