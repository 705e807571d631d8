import math
import random

import pytest

from workbench.measure import statistics
from workbench.protocol.messages import Turn
from workbench.results.trial import verdict_on

pytestmark = pytest.mark.quick


def measure(rng, true_speedup, process_spread, may_stop_early=False, noise=0.08, call_seconds=1):
    """The whole stopping rule, on a simulated machine that drifts."""
    blocks, drift = [], 0.0
    for look in statistics.interim_tests(1, may_stop_early):
        if look.fresh or not blocks:
            blocks.append([])
            luck = rng.gauss(0, process_spread)
        while sum(map(len, blocks)) < look.turns:
            drift = 0.9 * drift + rng.gauss(0, 0.1)
            old, new = (math.exp(drift + rng.gauss(0, noise)) for _ in range(2))
            rates = (old, true_speedup * math.exp(luck) * new)
            blocks[-1].append(tuple(Turn(rate, 0.1) for rate in rates))
        estimate = statistics.speedup(
            blocks, look.alpha, statistics.least_spread(False, call_seconds)
        )
        if (
            statistics.is_large(estimate.interval)
            if look.early
            else statistics.settled(estimate.interval, 1)
        ):
            break
    return estimate, look.turns


@pytest.mark.parametrize("may_stop_early", [False, True])
@pytest.mark.parametrize("true_speedup", [1.0, 0.9, 1.4, 2.0])
def test_intervals_cover_the_truth_wherever_the_rule_stops(true_speedup, may_stop_early):
    rng = random.Random(0)
    intervals = [
        measure(rng, true_speedup, statistics.PROCESS_SPREAD, may_stop_early)[0].interval
        for _ in range(300)
    ]
    assert sum(low <= true_speedup <= high for low, high in intervals) >= 0.95 * 300


def test_quick_steps_on_a_quiet_machine_seldom_get_a_false_verdict():
    """Their processes differ by more than the turns can show."""

    def false_share(call_seconds):
        rng = random.Random(3)
        estimates = [measure(rng, 1.0, 0.05, True, 0.02, call_seconds)[0] for _ in range(400)]
        return (
            sum(verdict_on(estimate.interval) in {"faster", "slower"} for estimate in estimates)
            / 400
        )

    assert false_share(0.001) < 0.025 < 0.05 < false_share(1)


def test_close_calls_get_more_turns_and_are_found():
    rng = random.Random(1)
    plain, close = ([measure(rng, speedup, 0.02) for _ in range(50)] for speedup in (2.0, 0.9))
    assert {turns for _, turns in plain} == {8}
    assert sum(turns for _, turns in close) > 3 * 8 * 50
    assert sum(verdict_on(estimate.interval) == "slower" for estimate, _ in close) >= 45


def test_only_a_large_difference_stops_at_the_early_look():
    rng = random.Random(2)
    large, small = (
        [measure(rng, speedup, 0.02, True)[1] for _ in range(100)] for speedup in (3.0, 1.1)
    )
    assert large.count(4) > 50
    assert max(large) == min(small) == 8


def test_processes_that_disagree_widen_the_interval():
    def width(*ratios):
        low, high = statistics.speedup(
            [[(Turn(1, 1), Turn(ratio, 1))] * 8 for ratio in ratios], 0.05
        ).interval
        return high / low

    assert width(1.0) > 1.05  # even with turns that agree perfectly
    assert width(0.8, 1.0, 1.2) > 1.4 > width(1.0, 1.0, 1.0)


def test_a_stall_counts_for_what_it_costs():
    assert statistics.throughput([Turn(100, 0.1)] * 9 + [Turn(100, 1.1)]).value == pytest.approx(
        500
    )


def test_the_alphas_sum_to_five_percent_and_effort_scales_the_turns():
    for may_stop_early in (False, True):
        assert sum(
            look.alpha for look in statistics.interim_tests(1, may_stop_early)
        ) == pytest.approx(0.05)
    assert [look.turns for look in statistics.interim_tests(2)] == [
        2 * look.turns for look in statistics.interim_tests(1)
    ]


@pytest.mark.parametrize(
    ("interval", "verdict"),
    [
        ((1.021, 1.04), "faster"),
        ((0.5, 0.979), "slower"),
        ((0.95, 1.05), "same"),
        ((1.01, 1.06), "inconclusive"),
        (None, "inconclusive"),
    ],
)
def test_verdict(interval, verdict):
    assert verdict_on(interval) == verdict
