"""From the learning curves of both sides to a verdict. docs/speed.md explains the rule."""

import math
import re
from dataclasses import dataclass
from statistics import fmean, stdev

from workbench.questions.check.record import Curve, LearningVerdict, final_loss
from workbench.results.metrics import less_is_better

# Without shuffling or dropout every seed gives the same value, so a tolerance has a floor. It is a share of how far the
# value fell, but a fall can be of any size, so it is at most a share of where the value ended.
_OF_THE_FALL, _OF_THE_END = 0.02, 0.05
_OF_A_SCORE, _EXAMPLES_OF_A_SCORE = 0.01, 2  # for accuracy and its like: one point, or so many examples
_TOO_WIDE = 0.5  # of the baseline's value: seeds that hide such a gap show nothing
_UNWEIGHED = r"loss|true_|false_"  # parts of the loss, and counts, trade off against each other


@dataclass(frozen=True)
class _Gap:
    """By how much the candidate is worse in one value."""

    name: str
    old: list[float]  # for each seed
    new: list[float]
    sign: int  # 1 where less is better
    floor: float

    @property
    def tolerance(self) -> float:
        return max(2 * stdev(self.old), self.floor, 1e-6 * abs(fmean(self.old)))

    def __str__(self) -> str:
        values = f"{fmean(self.new):.3g} against {fmean(self.old):.3g}"
        return f"{self.name} of {values}, with a tolerance of {self.tolerance:.2g}"

    def verdict(self) -> LearningVerdict:
        from scipy.special import stdtrit

        gaps = [self.sign * (new - old) for old, new in zip(self.old, self.new, strict=True)]
        gap, tolerance = fmean(gaps), self.tolerance
        error = float(stdtrit(len(gaps) - 1, 0.95)) * stdev(gaps) / math.sqrt(len(gaps))
        if gap > tolerance and (gap > error or min(gaps) > tolerance):
            return "worse"
        is_hidden = gap > max(self.floor, _TOO_WIDE * abs(fmean(self.old)))
        return "inconclusive" if gap > tolerance or max(gaps) > 3 * tolerance or is_hidden else "learns"


def _floor(start: float, end: float) -> float:
    return min(_OF_THE_FALL * abs(start - end), _OF_THE_END * abs(end))


def _metric_gaps(baseline: list[Curve], candidate: list[Curve], examples: float) -> list[_Gap]:
    gaps = []
    for name, first in baseline[0][-1].metrics.items():
        is_everywhere = all(name in curve[-1].metrics for curve in (*baseline, *candidate))
        if (is_error := less_is_better(name)) is None or re.search(_UNWEIGHED, name) or not is_everywhere:
            continue
        old, new = ([curve[-1].metrics[name] for curve in side] for side in (baseline, candidate))
        of_score = max(_OF_A_SCORE, _EXAMPLES_OF_A_SCORE / examples) * max(1, abs(first))
        floor = _floor(baseline[0][0].metrics.get(name, first), fmean(old)) if is_error else of_score
        gaps.append(_Gap(name, old, new, 1 if is_error else -1, floor))
    return gaps


def judge(
    baseline: list[Curve], candidate: list[Curve], examples: float = math.inf
) -> tuple[LearningVerdict, float | None, str]:
    """The verdict, the loss's tolerance and the reason. Each point was evaluated on so many `examples`."""
    old, new = final_loss(baseline), final_loss(candidate)
    if old is None:
        return "inconclusive", None, "the loss of the code as written is not finite. Run debug to find out why"
    if new is None:
        return "diverges", None, "its loss is no longer finite"
    if len(baseline) < 2:
        return "inconclusive", None, f"one seed gave a loss of {new:.3g} against {old:.3g}, and a tolerance takes two"
    start, own_start = (next(p.loss for p in side[0] if p.loss is not None) for side in (baseline, candidate))
    old_ends, new_ends = ([curve[-1].loss or 0 for curve in side] for side in (baseline, candidate))
    loss = _Gap("a loss", old_ends, new_ends, 1, _floor(start, old))
    tolerance, highest = loss.tolerance, max(start, own_start, old)
    if new > highest + max(tolerance, abs(highest) / 2):
        return "diverges", tolerance, f"its loss rose from {own_start:.3g} to {new:.3g}"
    gaps = [loss, *_metric_gaps(baseline, candidate, examples)]
    if worse := [gap for gap in gaps if gap.verdict() == "worse"]:
        return "worse", tolerance, "; ".join(map(str, worse[:2]))
    if unclear := [gap for gap in gaps if gap.verdict() == "inconclusive"]:
        return "inconclusive", tolerance, f"{unclear[0]}, but the seeds disagree. Try more seeds"
    if start - min(old, new) <= tolerance:
        return "inconclusive", tolerance, f"neither loss fell clearly below the first, {start:.3g}. Try a larger budget"
    return "learns", tolerance, "; ".join(map(str, gaps[:2]))
