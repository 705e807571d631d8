"""From a burst's speed and other costs to the time of the whole job, as docs/speed.md explains."""

import math
from dataclasses import dataclass

from workbench.measure.statistics import DRIFT_SPREAD, Measurement, with_error
from workbench.protocol.job_costs import JobCosts
from workbench.results.context import location_of
from workbench.results.job_time import CallbackTime, JobTime

# How far off a part may be, as a share of it. These are timed once or a few times, and not in
# paired turns.
_ERRORS = {"startup": 0.2, "validation": 0.15, "callbacks": 0.1}
_FILLING_ERROR = 0.1


@dataclass(frozen=True)
class TimedJob:
    costs: JobCosts
    rate: float  # examples per second
    first_rate: float  # the same in the first epoch

    @property
    def filling(self) -> float:
        """The seconds by which the first epoch is longer, since it fills a cache."""
        examples = self.costs.examples or 0
        return examples / self.first_rate - examples / self.rate

    def at_rate(self, rate: float) -> "TimedJob":
        return TimedJob(self.costs, rate, self.first_rate * rate / self.rate)

    def seconds(self, epochs: int | None) -> float:
        return sum(self.parts(epochs).values())

    def parts(self, epochs: int | None) -> dict[str, float]:
        """Return the seconds of each part for so many epochs, or with None for one later epoch."""
        costs = self.costs
        later_epoch = {
            "startup": 0.0,
            "training": (costs.examples or 0) / self.rate,
            "validation": costs.validations / (costs.epochs or 1) * costs.validation,
            "callbacks": sum(callback.each_epoch for callback in costs.callbacks),
        }
        if not epochs:
            return later_epoch
        once = {
            "startup": costs.startup,
            "training": self.filling,
            "validation": costs.first_validation - costs.validation if costs.validations else 0.0,
            "callbacks": sum(callback.once for callback in costs.callbacks),
        }
        return {name: once[name] + epochs * later_epoch[name] for name in once}

    def record(self, rate_interval: tuple[float, float] | None) -> JobTime:
        costs = self.costs
        epochs = costs.epochs or 1
        parts = self.parts(epochs)
        total = self.seconds(epochs)
        later_epoch = self.seconds(None)
        errors = [parts[name] * error for name, error in _ERRORS.items()]
        error = math.hypot(parts["training"] * _reach(rate_interval), *errors) / total
        factor = math.exp(math.hypot(DRIFT_SPREAD, error))
        callbacks = [
            CallbackTime(
                name=callback.name,
                seconds=callback.once + epochs * callback.each_epoch,
                in_batches=callback.in_batches,
                **location_of(callback),
            )
            for callback in costs.callbacks
        ]
        return JobTime(
            epochs=costs.epochs,
            **parts,
            interval=(total / factor, total * factor),
            first_epoch=total - (epochs - 1) * later_epoch,
            later_epoch=later_epoch,
            by_callback=callbacks,
            left_out=costs.left_out,
            is_upper_bound=costs.may_stop_early,
            is_loop=costs.is_loop,
        )


def job_ratio(new: TimedJob, old: TimedJob, steps: Measurement) -> Measurement:
    """Return how many times as fast the new job is, if its steps are `steps` times as fast.

    Unless the epochs of both are known, one later epoch stands for each job.
    """
    is_whole = new.costs.epochs and old.costs.epochs
    totals = []
    shares_in_turns = []  # of each job's time, the share that paired turns have measured
    errors = []
    for job in (old, new.at_rate(old.rate * steps.value)):
        parts = job.parts(job.costs.epochs if is_whole else None)
        filling = job.filling if is_whole else 0.0
        total = sum(parts.values())
        totals.append(total)
        shares_in_turns.append((parts["training"] - filling) / total)
        errors.append(_FILLING_ERROR * filling / total)
        if new.costs is not old.costs:  # an error in costs that both share cancels
            errors += [error * parts[name] / total for name, error in _ERRORS.items()]
    ratio = totals[0] / totals[1]
    if steps.interval is None:
        return Measurement(ratio, None)
    return with_error(ratio, math.hypot(_reach(steps.interval) * max(shares_in_turns), *errors))


def _reach(interval: tuple[float, float] | None) -> float:
    """Return half of an interval's width, as a logarithm."""
    return math.log(interval[1] / interval[0]) / 2 if interval else 2 * DRIFT_SPREAD
