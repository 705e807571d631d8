"""Choose among the knobs that were timed for a finding, and say what each measured."""

from dataclasses import dataclass
from typing import Any

from workbench.config import Config, changes_learning
from workbench.protocol.remedies import TimedKnobs
from workbench.results.finding import Finding, saying
from workbench.results.trial import Trial, verdict_on, without_effect
from workbench.runner import memory


def changed_knobs(config: Config, examined: Config) -> dict[str, Any]:
    knobs = config.to_dict()
    return {name: value for name, value in knobs.items() if value != getattr(examined, name)}


def as_arguments(knobs: dict[str, Any], separator: str) -> str:
    """Return the knobs as the user would type them, such as `precision="float32"`."""
    return separator.join(f"{name}={value!r}" for name, value in knobs.items()).replace("'", '"')


@dataclass(frozen=True)
class _Timed:
    trial: Trial
    knobs: dict[str, Any]  # those that differ from the examined Config
    of_job: bool

    @property
    def gain(self) -> float:
        return (self.trial.job_speedup if self.of_job else self.trial.speedup) or 0

    @property
    def interval(self) -> tuple[float, float] | None:
        return self.trial.job_interval if self.of_job else self.trial.interval

    @property
    def had_effect(self) -> bool:
        is_measured = self.trial.status == "ok" and bool(self.trial.speedup)
        return is_measured and not self.knobs.keys() <= self.trial.ignored.keys()

    @property
    def fits_in_memory(self) -> bool:
        return memory.holds(self.trial.peak_host_memory or 0)

    def sentence(self) -> str:
        digits = sum(self.gain < limit for limit in (1.5, 10))
        text = f"{as_arguments(self.knobs, ' with ')} measured {self.gain:.{digits}f}×"
        if self.interval:
            low, high = self.interval
            text += f" ({low:.{digits}f} to {high:.{digits}f})"
        if self.of_job:
            job = self.trial.job
            text += f" on {job.subject}" if job and job.epochs else " on an epoch"
        if self.knobs.get("cache"):
            text += " from the second epoch on"
        if not self.fits_in_memory:
            text += ", but would not fit in memory on all the data"
        if changes_learning(self.knobs) and self.trial.verdict == "faster":
            text += ", and changes what is learnt"
        return f"{text}."


def with_fastest_fix(
    finding: Finding, remedy: TimedKnobs, trials: list[Trial], examined: Config
) -> Finding:
    """Return the finding with each trial's figures, and with the best trial as its `fix`."""
    timed = []
    ignored = {}
    for trial in trials:
        knobs = changed_knobs(trial.config, examined)
        timed.append(_Timed(trial, knobs, remedy.of_job and bool(trial.job_speedup)))
        for name, reason in trial.ignored.items():
            if name in knobs and (remedy.of_job or name in remedy.explains):
                ignored[name] = reason

    measured = sorted((each for each in timed if each.had_effect), key=lambda each: -each.gain)
    best = _best(measured, remedy.at_any_speed)
    measured.sort(key=lambda each: each is not best)
    sentences = [each.sentence() for each in measured]
    failed = [each for each in timed if each.trial.status not in {"ok", "cancelled"}]
    if failed:
        label = as_arguments(failed[0].knobs, " with ")
        sentences.append(f"{label} failed. {failed[0].trial.message}")
    sentences += without_effect(ignored)
    if best:
        return saying(finding, *sentences, fix=best.trial.config, trial=best.trial)
    if measured:
        sentences.append("No knob was shown to help.")
    return saying(finding, *sentences)


def _best(fastest_first: list[_Timed], at_any_speed: bool) -> _Timed | None:
    """Return the fastest, or else one with fewer knobs that is not clearly slower."""
    offered = [
        each
        for each in fastest_first
        if each.fits_in_memory and (at_any_speed or verdict_on(each.interval) == "faster")
    ]
    if not offered:
        return None
    fastest = offered[0]
    for each in offered:
        interval = each.trial.interval
        is_simpler = len(each.knobs) < len(fastest.knobs)
        if is_simpler and interval and interval[1] > (fastest.trial.speedup or 0):
            return each
    return fastest
