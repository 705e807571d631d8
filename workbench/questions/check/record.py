"""`Check`: whether a setting still learns."""

import itertools
import math
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Literal

from workbench.config import Config
from workbench.results.answer import Answer

LearningVerdict = Literal["learns", "worse", "diverges", "inconclusive"]
Basis = Literal["validation data", "held-out training data", "the training loss"]

# Without shuffling or dropout every seed gives the same loss. The tolerance is at least this share of the loss's fall.
LEAST_TOLERANCE = 0.02


@dataclass(frozen=True, kw_only=True)
class Point:
    examples: int
    seconds: float  # of training, without start-up and evaluation
    loss: float | None  # None if it is not finite
    metrics: dict[str, float] = field(default_factory=dict)


Curve = list[Point]


@dataclass(frozen=True, kw_only=True)
class Check(Answer):
    kind: Literal["check"] = field(default="check", repr=False)
    verdict: LearningVerdict = "inconclusive"
    reason: str = ""
    basis: Basis | None = None
    examples: int = 0  # that each run trained on
    baseline: list[Curve] = field(default_factory=list, repr=False)  # one for each seed
    candidate: list[Curve] = field(default_factory=list, repr=False)
    baseline_loss: float | None = None  # at the end, the mean over the seeds
    candidate_loss: float | None = None
    tolerance: float | None = None
    baseline_seconds: float | None = None
    time_to_target: float | None = None  # until the candidate's loss is the baseline's last; None if it never is
    scalings: dict[str, Config] = field(default_factory=dict)  # to check next, for a changed batch size


def final_loss(curves: list[Curve]) -> float | None:
    losses = [curve[-1].loss for curve in curves]
    return fmean(loss or 0 for loss in losses) if losses and None not in losses else None


def judge(baseline: list[Curve], candidate: list[Curve]) -> tuple[LearningVerdict, float | None, str]:
    """The verdict, the tolerance and the reason. docs/speed.md explains the rule."""
    from scipy.special import stdtrit

    old, new = final_loss(baseline), final_loss(candidate)
    if old is None:
        return "inconclusive", None, "the loss of the code as written is not finite. Run debug to find out why"
    if new is None:
        return "diverges", None, "its loss is no longer finite"
    start = next(point.loss for point in baseline[0] if point.loss is not None)
    own_start = next(point.loss for point in candidate[0] if point.loss is not None)
    ends = [curve[-1].loss or 0 for curve in baseline]
    losses = f"a loss of {new:.3g} against {old:.3g}"
    if len(ends) < 2:
        return "inconclusive", None, f"one seed gave {losses}, and a tolerance takes two"
    tolerance = max(2 * stdev(ends), LEAST_TOLERANCE * abs(start - old), 1e-6 * abs(old))
    highest = max(start, own_start, old)
    if new > highest + max(tolerance, abs(highest) / 2):
        return "diverges", tolerance, f"its loss rose from {own_start:.3g} to {new:.3g}"

    gaps = [(curve[-1].loss or 0) - end for curve, end in zip(candidate, ends, strict=True)]
    error = float(stdtrit(len(gaps) - 1, 0.95)) * stdev(gaps) / math.sqrt(len(gaps))
    within = f"{losses}, with a tolerance of {tolerance:.2g}"
    if new - old > tolerance and (new - old > error or min(gaps) > tolerance):
        return "worse", tolerance, within
    if new - old > tolerance or max(gaps) > 3 * tolerance:
        return "inconclusive", tolerance, f"{within}, but the seeds disagree. Try more seeds"
    if start - min(old, new) <= tolerance:
        return "inconclusive", tolerance, f"neither loss fell clearly below the first, {start:.3g}. Try a larger budget"
    return "learns", tolerance, within


def time_to_reach(target: float, curves: list[Curve]) -> float | None:
    """When the mean of the curves first falls to `target`."""
    if final_loss(curves) is None:
        return None
    mean = [
        (fmean(point.seconds for point in points), fmean(point.loss or 0 for point in points))
        for points in zip(*curves, strict=False)
    ]
    if mean[0][1] <= target:
        return mean[0][0]
    for (before, high), (after, low) in itertools.pairwise(mean):
        if low <= target + 1e-6 * abs(target):
            return before + (after - before) * min(1, (high - target) / max(high - low, 1e-30))
    return None
