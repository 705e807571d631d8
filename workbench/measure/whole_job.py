"""From a burst's speed and its other costs to the time of the whole job. docs/speed.md explains the method."""

import math
from dataclasses import dataclass

from workbench.config import Config
from workbench.measure.statistics import DRIFT_SPREAD, Measurement
from workbench.protocol.job_costs import JobCosts
from workbench.results.context import location_of
from workbench.results.job_time import CallbackTime, JobTime

# These knobs act on the training data alone, so settings that differ only in them share their other
# costs.
OF_TRAINING_DATA = frozenset({"cache", "prefetch", "parallel_map", "vectorize"})
# How far off a part may be, as a share of it. These are timed once or a few times, and not in
# paired turns.
_ERRORS = {"startup": 0.2, "validation": 0.15, "callbacks": 0.1}
_FILLING_ERROR = 0.1


@dataclass(frozen=True)
class TimedJob:
    costs: JobCosts
    rate: float  # examples per second
    first_rate: float | None = None  # in the first epoch, where that differs

    @property
    def filling(self) -> float:
        """The seconds by which the first epoch is longer, since it fills a cache."""
        examples = self.costs.examples or 0
        return examples / (self.first_rate or self.rate) - examples / self.rate

    def parts(self, epochs: int | None) -> dict[str, float]:
        """For so many epochs, or with None for one of the later ones."""
        costs, examples = self.costs, self.costs.examples or 0
        share = costs.validations / (costs.epochs or 1)
        parts = {
            "startup": 0.0,
            "training": (epochs or 1) * examples / self.rate,
            "validation": (epochs or 1) * share * costs.validation,
            "callbacks": (epochs or 1) * sum(callback.each_epoch for callback in costs.callbacks),
        }
        if epochs:
            parts["startup"] = costs.startup
            parts["training"] += self.filling
            parts["validation"] += (
                costs.first_validation - costs.validation if costs.validations else 0.0
            )
            parts["callbacks"] += sum(callback.once for callback in costs.callbacks)
        return parts

    def record(self, rate_interval: tuple[float, float] | None) -> JobTime:
        costs, epochs = self.costs, self.costs.epochs or 1
        parts = self.parts(epochs)
        total, later = sum(parts.values()), sum(self.parts(None).values())
        errors = [parts[name] * error for name, error in _ERRORS.items()]
        factor = math.exp(
            math.hypot(
                DRIFT_SPREAD, math.hypot(parts["training"] * _reach(rate_interval), *errors) / total
            )
        )
        callbacks = [
            CallbackTime(
                name=c.name,
                seconds=c.once + epochs * c.each_epoch,
                in_batches=c.in_batches,
                **location_of(c),
            )
            for c in costs.callbacks
        ]
        return JobTime(
            epochs=costs.epochs,
            **parts,
            interval=(total / factor, total * factor),
            first_epoch=total - (epochs - 1) * later,
            later_epoch=later,
            by_callback=callbacks,
            left_out=costs.left_out,
            is_upper_bound=costs.may_stop_early,
        )


def job_ratio(new: TimedJob, old: TimedJob, steps: Measurement) -> Measurement:
    """The old job's time over the new one's.

    `steps` is the ratio of their rates, from paired turns.
    """
    if new.costs.epochs and old.costs.epochs:
        ours, theirs = new.parts(new.costs.epochs), old.parts(old.costs.epochs)
        filling = new.filling, old.filling
    else:
        ours, theirs = new.parts(None), old.parts(None)
        filling = 0.0, 0.0
    total, other = sum(ours.values()), sum(theirs.values())
    if steps.interval is None:
        return Measurement(other / total, None)
    in_turns = max(
        (ours["training"] - filling[0]) / total, (theirs["training"] - filling[1]) / other
    )
    errors = [
        _reach(steps.interval) * in_turns,
        _FILLING_ERROR * filling[0] / total,
        _FILLING_ERROR * filling[1] / other,
    ]
    for name, error in _ERRORS.items() if new.costs is not old.costs else ():
        errors += [error * ours[name] / total, error * theirs[name] / other]
    factor = math.exp(math.hypot(*errors))
    return Measurement(other / total, (other / total / factor, other / total * factor))


def larger_validation_batch(effective: Config) -> int | None:
    """A size worth trying.

    Without gradients, four times the training's batch needs no more memory than that.
    """
    size = 4 * (effective.batch_size or 32)
    return size if size >= 2 * (effective.validation_batch_size or size) else None


def _reach(interval: tuple[float, float] | None) -> float:
    """Half of an interval's width, as a logarithm."""
    return math.log(interval[1] / interval[0]) / 2 if interval else 2 * DRIFT_SPREAD
