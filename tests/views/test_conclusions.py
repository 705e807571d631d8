"""What a report concludes from several answers."""

import dataclasses
import re

import pytest

import workbench as wb
from tests import helpers
from tests.views.test_answers import COMMON
from workbench.results.script_time import Part, ScriptTime

BUSY = "Other programs kept the machine busy."


def script_of(seconds):
    parts = [Part(kind="fit", seconds=seconds, file="train.py", line=9, text="model.fit(x, y)")]
    return ScriptTime(name="train.py", parts=parts, interval=(seconds / 2, seconds * 2))


def tuning(seconds_after):
    baseline = helpers.made_up_trial()
    best = helpers.made_up_trial(2.0, "faster", {"cache": True})
    times = {"script": script_of(50), "patched_script": script_of(seconds_after)}
    code = f"# to {seconds_after} seconds\n"
    return wb.Tuning(**COMMON, budget=9, baseline=baseline, best=best, code=code, **times)


def review(**fields):
    cause = wb.Finding(kind="eager", severity="info", name="eager", message="A <graph> saves 42 s.")
    times = {"seconds_before": 50, "seconds_after": 8, "script": script_of(50)}
    return wb.Review(**COMMON, budget=9, subject="train.py", findings=[cause], **times | fields)


def opening_of(results, path):
    page = wb.Results(results).report(path).read_text().partition("<body>")[2]
    return re.sub(r"<[^>]+>", "", page.partition("<details")[0]), page


@pytest.mark.quick
def test_the_best_tuning_is_the_conclusion_and_not_the_latest(tmp_path):
    failed = wb.Tuning(**COMMON, budget=1, status="timeout", message="The budget ended.")
    timeline = wb.Timeline(**COMMON, script=script_of(44))
    opening, page = opening_of(
        [timeline, tuning(25), tuning(10), tuning(20), failed], tmp_path / "r.html"
    )
    assert "takes about 10 s instead of 50 s" in opening
    assert [words for words in ("25 s", "20 s", "44 s", "budget ended") if words in opening] == []
    assert re.findall(r"# to (\d+) seconds", page) == ["10"]
    assert page.count("takes about 10 s instead of") == 1


@pytest.mark.quick
def test_a_review_opens_the_report_with_its_warning_beside_it_and_said_once(tmp_path):
    results = [dataclasses.replace(tuning(25), warnings=[BUSY]), review(warnings=[BUSY])]
    opening, page = opening_of(results, tmp_path / "r.html")
    assert re.search(
        rf"50 s → 8.0 s, with the same results.\s+{BUSY}\s+1. A &lt;graph&gt;", opening
    )
    assert ("25 s" in opening, page.count(BUSY), page.count("saves 42 s")) == (False, 1, 1)
    markdown = wb.Results(results).report(tmp_path / "r.md").read_text()
    assert (markdown.count(BUSY), markdown.count("saves 42 s")) == (1, 1)


@pytest.mark.quick
def test_a_fault_leads_until_a_later_review_lacks_it(tmp_path):
    fault = wb.Finding(kind="bad_metric", severity="error", name="f1", message="It misleads.")
    faulty = dataclasses.replace(review(seconds_after=None), findings=[fault])
    opening, _ = opening_of([review(), faulty], tmp_path / "r.html")
    assert ("has a fault" in opening, "with the same results" in opening) == (True, False)
    opening, _ = opening_of([faulty, review()], tmp_path / "r.html")
    assert ("has a fault" in opening, "with the same results" in opening) == (False, True)


def test_the_details_fold_away_and_print(tmp_path, browser):
    path = wb.Results([review(code="the patch\n")]).report(tmp_path / "r.html")
    page = browser.new_page()
    page.goto(path.as_uri())
    patch = page.get_by_text("the patch", exact=True)
    table = page.get_by_text("train.py:9")
    assert (patch.is_visible(), table.is_visible()) == (False, False)
    page.get_by_text("Code to paste").click()
    assert (patch.is_visible(), table.is_visible()) == (True, False)
    page.emulate_media(media="print")
    assert table.is_visible()
    page.close()


@pytest.mark.quick
def test_times_without_an_early_stop_are_called_that():
    script = dataclasses.replace(script_of(50), is_upper_bound=True)
    assert str(review(script=script)).startswith("train.py without an early stop: 50 s → 8.0 s")
    assert "train.py without an early stop takes" in str(
        dataclasses.replace(tuning(25), script=script)
    )
