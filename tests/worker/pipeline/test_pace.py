import pytest

from workbench.worker.pipeline import samples

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("runs", "seconds", "busy"),
    [
        # Each run is the wall and CPU milliseconds of an element.
        # This stage sleeps, and at times its calls cost much CPU.
        ([(3, 1.2), (3.2, 1.3), (2.5, 1), (3, 0.5), (3, 1), (3, 1)], 2.5, 0.2),
        ([(9, 2.2), (16, 3), (2.5, 2)], 2.5, 0.8),  # it computes, and at first is kept from a core
        ([(2, 2), (40, 2)], 2, 1),  # a plain case takes two runs
    ],
)
def test_a_busy_machine_does_not_turn_waiting_into_computing_or_the_reverse(
    monkeypatch, runs, seconds, busy
):
    paces = [samples.Pace(10, 10 * wall / 1000, False, cpu / wall) for wall, cpu in runs]
    monkeypatch.setattr(samples, "pace", lambda *_: paces.pop(0))
    pace = samples.undisturbed_pace(None, 0.1)
    assert (1000 * pace.seconds_for(1), pace.busy) == pytest.approx((seconds, busy))
    assert paces == []
