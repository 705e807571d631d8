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
    # The trials by the knob's value, rising. The baseline is among them if it lies on the curve.
    points: dict[float, Trial]

    @property
    def speedups(self) -> dict[float, float]:
        """The speed-ups of the points that finished, and at which the knob took effect."""
        return {
            value: trial.speedup
            for value, trial in self.points.items()
            if trial.speedup and trial.status == "ok" and self.knob not in trial.ignored
        }

    @property
    def knee(self) -> float | None:
        """The smallest value that is about as fast as the best."""
        speedups = self.speedups
        if not speedups:
            return None
        best = max(speedups.values())
        least = best / LEVEL
        # A best point before the last may be luck. At the end, it may as well be a rise.
        if speedups[max(speedups)] < best:
            surely = max(
                (self.points[value].interval or [speedups[value]])[0] for value in speedups
            )
            least = min(least, max(surely, best / _NOISY_LEVEL))
        return next(value for value in speedups if speedups[value] >= least)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def curves_of(comparison: Comparison) -> list[Curve]:
    """Return one curve for each value of the other swept knob.

    There are none without a numeric knob, or with over two knobs.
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
    own = getattr(written, knob)
    for rest, points in by_rest.items():
        if is_number(own) and changed(written, **rest.to_dict()) == written:
            points.setdefault(own, comparison.baseline)
    return [Curve(knob, rest, dict(sorted(points.items()))) for rest, points in by_rest.items()]
