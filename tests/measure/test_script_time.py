"""Two versions of a script that can stop early, side by side."""

import pytest

from workbench.dry_run.record import Ending
from workbench.dry_run.timing.record import Amounts, Place, TimedRecord, TimingPlan
from workbench.measure.script_time import TimedScript, side_by_side

pytestmark = pytest.mark.quick

CALLBACK = Place("python", ("train.py", 1))
MOST = 100


def fit(each_epoch, stop=None):
    """A fit with 2 s of tracing. Without a `stop`, it was cut after five epochs."""
    epochs = stop or MOST
    return Amounts(
        seconds=2 + each_epoch * epochs,
        scaled=0 if stop else each_epoch * (MOST - 5),
        less=each_epoch * (epochs - 3),
        more=each_epoch * (MOST - epochs),
        epochs=epochs,
        in_epochs=each_epoch * epochs,
    )


def timed(*fits, callback=None):
    amounts = {Place("fit", ("train.py", 5 + at), "fit"): each for at, each in enumerate(fits)}
    amounts |= {CALLBACK: callback} if callback else {}
    record = TimedRecord(amounts, ending=Ending("end"))
    return TimedScript("train.py", TimingPlan(20, 60), record, importing=0)


def totals(*pair, **options):
    return [pytest.approx(each.time.total) for each in side_by_side(*pair, **options)]


def test_each_fit_takes_its_stop_from_the_version_that_got_there():
    before = timed(fit(2), fit(4))
    assert before.time.is_upper_bound
    after = timed(fit(1, stop=10), fit(3, stop=20))
    assert totals(before, after) == [22 + 82, 12 + 62]
    assert totals(after, before) == [12 + 62, 22 + 82]
    assert not side_by_side(before, after)[0].time.is_upper_bound


def test_a_stop_that_neither_saw_leaves_an_upper_bound():
    pair = side_by_side(timed(fit(2), fit(4)), timed(fit(1, stop=10), fit(3)))
    assert [each.time.is_upper_bound for each in pair] == [True, True]
    assert [each.time.epochs for each in pair] == [[10, MOST]] * 2


def test_the_lines_of_callbacks_stop_too():
    before = timed(fit(2), callback=Amounts(seconds=51, in_epochs=50))
    after = timed(fit(1, stop=10), callback=Amounts(seconds=6, in_epochs=5))
    assert totals(before, after) == [22 + 6, 12 + 6]


def test_a_later_stop_counts_only_against_a_patch_that_changes_learning():
    pair = timed(fit(2, stop=10)), timed(fit(1, stop=30))
    assert totals(*pair) == [22, 12]
    assert totals(*pair, learns_alike=False) == [22, 32]
