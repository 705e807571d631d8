"""`Check`: whether a setting still learns."""

import itertools
import math
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Literal

from workbench.config import Config
from workbench.results.answer import Answer

LearningVerdict = Literal["learns", "worse", "diverges", "inconclusive"]
Basis = Literal["validation data", "held-out training data", "the training loss"]  # what the loss is measured on
VALIDATION_DATA: Basis = "validation data"
HELD_OUT_DATA: Basis = "held-out training data"
TRAINING_LOSS: Basis = "the training loss"
SQUARE_ROOT = "square root"  # a key of `Check.scalings`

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
    """What `Workbench.check` returns: whether a setting learns as well as the code as written.

    Attributes:
        verdict: "learns", "worse", "diverges" or "inconclusive".
        reason: The evidence for the verdict, in words.
        basis: What the loss was measured on: "validation data", "held-out training data" or "the training loss".
            None if no seed finished.
        examples: The number of examples that each run trained on.
        baseline: The learning curves of the code as written, one for each seed. A curve is a list of points, each
            with `examples`, `seconds` of training, `loss` and `metrics`.
        candidate: The same for the setting that was checked, which is in `config`.
        baseline_loss: The baseline's final loss, averaged over the seeds. None if unmeasured or not finite.
        candidate_loss: The same for the candidate.
        tolerance: How much higher the candidate's final loss may be: twice the standard deviation of the
            baseline's, and at least 2% of its fall. None if the losses could not be compared.
        baseline_seconds: The seconds that the baseline trained, averaged over the seeds.
        time_to_target: The seconds of training until the candidate reaches `baseline_loss`, or None if it never does.
        scalings: For a changed batch size, the Configs to check next, with the learning rate scaled by the "linear"
            and the "square root" rule.
        kind: "check", its name in a results file.
        status, message: "ok", or else how the run ended, with the cause and the remedy.
        notes, warnings: What to know before trusting the numbers.
        details: The worker's traceback and log after a failure. It is never saved.

    Example:
        ```python
        check = bench.check(wb.Config(batch_size=64), seeds=2, epochs=1)
        print(check.verdict, check.reason)
        ```
    """

    kind: Literal["check"] = field(default="check", repr=False)
    verdict: LearningVerdict = "inconclusive"
    reason: str = ""
    basis: Basis | None = None
    examples: int = 0
    baseline: list[Curve] = field(default_factory=list, repr=False)
    candidate: list[Curve] = field(default_factory=list, repr=False)
    baseline_loss: float | None = None
    candidate_loss: float | None = None
    tolerance: float | None = None
    baseline_seconds: float | None = None
    time_to_target: float | None = None
    scalings: dict[str, Config] = field(default_factory=dict)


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
