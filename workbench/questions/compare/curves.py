"""The curves that a sweep over a numeric knob gives, and where each stops rising."""

from dataclasses import dataclass
from typing import Any

from workbench.config import Config, changed
from workbench.questions.compare.record import Comparison
from workbench.results.trial import Trial, batch_cap

LEVEL = 1.1  # within this factor of the best speed, a curve counts as level
# And within this one where no interval lies above the point: the best of noisy points is lucky.
_NOISY_LEVEL = 1.25


@dataclass(frozen=True)
class Curve:
    knob: str
    rest: Config  # what its points have in common
    # By the knob's value, rising; the baseline is one where it lies on the curve.
    points: dict[float, Trial]

    @property
    def speedups(self) -> dict[float, float]:
        """Of the points that finished, and at which the knob took effect."""
        done = {
            x: trial
            for x, trial in self.points.items()
            if trial.status == "ok" and self.knob not in trial.ignored
        }
        return {x: trial.speedup for x, trial in done.items() if trial.speedup}

    @property
    def knee(self) -> float | None:
        """The smallest value that is about as fast as the best."""
        speedups = self.speedups
        best = max(speedups.values(), default=0)
        surely = max(
            ((self.points[x].interval or [speedup])[0] for x, speedup in speedups.items()),
            default=0,
        )
        # At the end, it may as well be a rise.
        may_be_lucky = bool(speedups) and speedups[max(speedups)] < best
        least = min(best / LEVEL, max(surely, best / _NOISY_LEVEL) if may_be_lucky else best)
        return next((x for x, speedup in speedups.items() if speedup >= least), None)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def curves_of(comparison: Comparison) -> list[Curve]:
    """One curve for each value of the other swept knob.

    There are none without a numeric knob, or with over two.
    """
    values = {
        name: [trial.config.to_dict().get(name) for trial in comparison.trials]
        for name in comparison.swept
    }
    numeric = [name for name, each in values.items() if each and all(map(is_number, each))]
    if not numeric or len(values) > 2:
        return []
    knob = max(numeric, key=lambda name: (len(set(values[name])), name == "batch_size"))
    by_rest: dict[Config, dict[float, Trial]] = {}
    for trial in comparison.trials:
        points = by_rest.setdefault(changed(trial.config, **{knob: None}), {})
        if knob == "batch_size" and (cap := batch_cap(trial)):
            points.setdefault(cap, trial)
        else:
            points[getattr(trial.config, knob)] = trial
    written = comparison.baseline.effective
    for rest, points in by_rest.items():
        if (
            is_number(own := getattr(written, knob))
            and changed(written, **rest.to_dict()) == written
        ):
            points.setdefault(own, comparison.baseline)
    return [Curve(knob, rest, dict(sorted(points.items()))) for rest, points in by_rest.items()]
