"""Guesses, their marking, and what else the lessons call."""

import dataclasses
from types import SimpleNamespace

import pytest

import workbench as wb
from tests.helpers import ROOT, made_up_comparison, made_up_trial
from workbench import course
from workbench.views.view import view_of

pytestmark = pytest.mark.quick

SAVED = {
    result.kind: result
    for result in wb.load(ROOT / "tests" / "results" / "version-1-answers.json").results
}
COMPARISON = made_up_comparison(
    made_up_trial(2.0, "faster", {"batch_size": 64}),
    made_up_trial(1.01, "inconclusive", {"xla": True}),
    made_up_trial(0.5, "slower", {"threads": 1}),
    made_up_trial(3.0, "faster", {"cache": True}, status="cancelled"),
)


def quiz_of(result):
    return view_of(result).quiz(result)


def test_guesses_are_marked_and_a_typo_loses_nothing(capsys):
    course.score(COMPARISON, [" Faster", "faster", "slwoer"])
    assert capsys.readouterr().out.splitlines() == [
        "Batch 64. ✓ Measured: faster.",
        "XLA. ✗ Measured: no clear difference. The guess was: faster.",
        '1 thread. Measured: slower. "slwoer" is none of: faster, slower, no clear difference.',
        "Cache. The measurement does not tell.",
    ]


@pytest.mark.parametrize("kind", sorted(SAVED.keys() - {"training"}))
def test_each_kind_of_result_has_a_riddle_with_a_wrong_and_a_right_choice(kind):
    (item,) = quiz_of(SAVED[kind])
    assert set() < set(item.right) <= set(item.choices)
    assert len(item.choices) > 1


def test_choices_that_the_intervals_do_not_tell_apart_are_both_right():
    spans = {"near": (1.5, 2.5), "quickest": (1.0, 2.0), "slow": (2.1, 3.0), "failed": None}
    variants = [
        wb.Variant(name=name, status="ok", latency_interval=span) for name, span in spans.items()
    ]
    (item,) = quiz_of(dataclasses.replace(SAVED["compression"], variants=variants))
    assert (item.choices, item.right) == (list(spans), ["near", "quickest"])
    (item,) = quiz_of(dataclasses.replace(SAVED["tuning"], best=made_up_trial(3.0, "faster")))
    assert item.right == ["1.5× to 3×", "over 3×"]


def test_a_debug_that_was_stopped_does_not_count_as_healthy():
    healthy = dataclasses.replace(SAVED["debug"], findings=[], status="ok")
    assert quiz_of(healthy)[0].right == ["nothing"]
    assert quiz_of(dataclasses.replace(healthy, status="cancelled"))[0].right == []


def test_keep_never_overwrites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a[1].ipynb").touch()
    bench = SimpleNamespace(results=[COMPARISON])
    assert [course.keep("a[1]", bench).name for _ in range(2)] == ["a[1].json", "a[1]-2.json"]


def test_the_data():
    images, labels = course.fashion_mnist()
    assert (images.shape, set(labels)) == ((10_000, 28, 28, 1), set(range(10)))
    assert (course.sms_spam()["spam"].sum(), len(course.census())) == (557, 32_561)
