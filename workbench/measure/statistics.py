"""Speed-ups, intervals and verdicts from paired turns. docs/reading-results.md has the method."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from workbench.protocol.messages import Turn
from workbench.results.trial import verdict_on

Pair = tuple[Turn, Turn]  # the baseline's turn and the candidate's, from one round

# Two processes with the same settings differ in speed for as long as they live. One pair of them
# cannot show by how much, so an interval allows at least this standard deviation of the log ratio
# (benchmarks/verdicts.py measures it).
PROCESS_SPREAD = 0.02
# A step of about a millisecond is mostly the handing of work between threads, in which processes
# differ more.
QUICK_SPREAD = 0.05
_QUICK_CALL = 0.003  # seconds
# The same for whole bursts that run one after the other, where the machine's drift does not cancel.
DRIFT_SPREAD = 0.10
_SPREAD_FREEDOM = 20  # the degrees of freedom assumed for these spreads


def least_spread(in_bursts: bool, call_seconds: float = math.inf) -> float:
    """Return the spread to allow, given the quicker process's time for one training call."""
    if in_bursts:
        return DRIFT_SPREAD
    return QUICK_SPREAD if call_seconds < _QUICK_CALL else PROCESS_SPREAD


@dataclass(frozen=True)
class InterimTest:
    """A moment at which a measurement may stop, and the chance of error that it may spend."""

    turns: int
    alpha: float
    fresh: bool  # the turns that lead up to it are taken by new processes
    early: bool = False  # it stops only for a large difference


def interim_tests(effort: float, may_stop_early: bool = False) -> list[InterimTest]:
    """Return the stopping rule, which is fixed in advance.

    The alphas sum to 5%, so the interval holds wherever it stops.
    """
    first = max(3, round(8 * effort))
    # Fewer than four turns give no interval to stop on, and more effort asks for a narrow one.
    early = may_stop_early and first == 8
    late_alphas = (0.005, 0.005) if early else (0.01, 0.02)
    schedule = zip((1, 2, 4, 8, 12), (0.01, 0.005, 0.005, *late_alphas), strict=True)
    tests = [
        InterimTest(first * multiple, alpha, fresh=multiple > 2) for multiple, alpha in schedule
    ]
    return [InterimTest(first // 2, 0.02, fresh=False, early=True), *tests] if early else tests


@dataclass(frozen=True)
class Measurement:
    value: float
    interval: tuple[float, float] | None  # None from too few turns


def throughput(turns: Sequence[Turn]) -> Measurement:
    """Divide all examples by all seconds, so that a stall costs what it does in a long run."""
    rate = _rate(turns)
    if len(turns) < 3:
        return Measurement(rate, None)
    spread = variance(_influence(turns)) / len(turns) + PROCESS_SPREAD**2 / 2
    return _around(rate, spread, len(turns) - 1, 0.05)


def speedup(
    blocks: Sequence[Sequence[Pair]], alpha: float, least_spread: float = PROCESS_SPREAD
) -> Measurement:
    """Return the ratio of throughputs over the paired turns.

    Each block comes from its own pair of processes.
    """
    blocks = [block for block in blocks if block]
    baseline, candidate = zip(*(pair for block in blocks for pair in block), strict=True)
    ratio = _rate(candidate) / _rate(baseline)
    pairs = len(baseline)
    turn_freedom = pairs - len(blocks)
    if turn_freedom < 2:
        return Measurement(ratio, None)

    differences = map(operator.sub, _influence(candidate), _influence(baseline))
    groups = [[next(differences) for _ in block] for block in blocks]
    within = (
        sum(variance(group) * (len(group) - 1) for group in groups if len(group) > 1) / turn_freedom
    )
    between = 0.0
    if len(groups) > 1:
        between = variance(map(fmean, groups)) - within * fmean(1 / len(group) for group in groups)

    of_turns = within / pairs
    of_processes = max(between, least_spread**2) * sum(
        (len(group) / pairs) ** 2 for group in groups
    )
    spread = of_turns + of_processes
    # Welch and Satterthwaite's degrees of freedom for a sum of two variances.
    freedom = spread**2 / (
        of_turns**2 / turn_freedom + of_processes**2 / (_SPREAD_FREEDOM + len(groups) - 1)
    )
    return _around(ratio, spread, freedom, alpha)


def settled(interval: tuple[float, float] | None, effort: float) -> bool:
    """Tell whether there is a verdict, or a difference worth more turns is ruled out.

    At effort 1, a difference of 10% is worth more turns.
    """
    if not interval:
        return False
    low, high = interval
    margin = max(0.5, 1 - 0.1 / effort)
    return verdict_on(interval) != "inconclusive" or (margin < low and high < 1 / margin)


def is_large(interval: tuple[float, float] | None) -> bool:
    """Tell whether a difference is surely a quarter or more, and known within a factor of two."""
    if not interval:
        return False
    low, high = interval
    return (low > 1.25 or high < 0.8) and high < 2 * low


def _rate(turns: Sequence[Turn]) -> float:
    return sum(turn.examples for turn in turns) / sum(turn.seconds for turn in turns)


def _influence(turns: Sequence[Turn]) -> list[float]:
    """Return each turn's pull on the log of the rate: the delta method for a ratio of sums."""
    examples = fmean(turn.examples for turn in turns)
    seconds = fmean(turn.seconds for turn in turns)
    return [turn.examples / examples - turn.seconds / seconds for turn in turns]


def _around(value: float, log_variance: float, freedom: float, alpha: float) -> Measurement:
    from scipy.special import stdtrit  # Student's quantile; scipy.stats takes a second to import

    return with_error(value, float(stdtrit(freedom, 1 - alpha / 2)) * math.sqrt(log_variance))


def with_error(value: float, log_error: float) -> Measurement:
    """Give a value the interval that reaches `log_error` to each side of its logarithm."""
    factor = math.exp(log_error)
    return Measurement(value, (value / factor, value * factor))
