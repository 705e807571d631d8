"""Records as plain rows, which the table, the plot and the terminal then only have to draw."""

from dataclasses import dataclass

from workbench.results.answer import Answer
from workbench.results.results_file import Results
from workbench.results.trial import Comparison, Trial, without_effect
from workbench.views import wording

COLUMNS = ("Setting", "Examples/s", "Speed-up", "95% interval", "Verdict", "Peak memory", "Start-up")
SCALED = "Examples/s is each run's speed-up times the latest baseline, so that runs from different moments compare."


@dataclass(frozen=True)
class Row:
    label: str
    trial: Trial
    comparison: Comparison | None  # None for a trial shown alone
    is_baseline: bool
    throughput: float | None
    throughput_range: tuple[float, float] | None
    running: bool = False

    @property
    def verdict(self) -> str:
        if self.running:
            return "measuring"
        if self.trial.status != "ok":
            return self.trial.status.replace("_", " ")
        return "baseline" if self.is_baseline else self.trial.verdict or "no baseline"

    @property
    def tags(self) -> list[str]:
        """What must stand beside the numbers wherever they are shown."""
        provenance = [self.trial.provenance] if self.trial.provenance != "measured" else []
        return [*provenance, *(f"{knob} ignored" for knob in self.trial.ignored)]

    @property
    def remarks(self) -> list[str]:
        trial = self.trial
        remarks = [trial.message] if trial.message and not self.running else []
        remarks += without_effect(trial.ignored)
        if trial.first_epoch_throughput and trial.first_epoch_throughput != trial.throughput:
            remarks.append(f"First epoch: {wording.rate(trial.first_epoch_throughput)} examples/s.")
        if trial.staleness is not None:
            remarks.append(wording.staleness(trial.staleness))
        if trial.peak_device_memory and trial.peak_host_memory:
            remarks.append(f"The peak is the GPU's; the host's is {wording.megabytes(trial.peak_host_memory)}.")
        return [*remarks, *trial.notes]

    @property
    def cells(self) -> tuple[str, ...]:
        trial, peak = self.trial, self.trial.peak
        ratio, interval = wording.ratio(trial.speedup, trial.interval) if trial.speedup else ("", "")
        return (
            self.label + (f" ({trial.provenance})" if trial.provenance != "measured" else ""),
            wording.rate(self.throughput) if self.throughput else "–",
            ratio if ratio and not self.is_baseline else "–",
            interval or "–",
            self.verdict,
            wording.megabytes(peak) if peak else "–",
            f"{trial.startup:.1f} s" if trial.startup else "–",
        )


def _results_of(record: object) -> list[object]:
    return [*record.results, *record.code] if isinstance(record, Results) else [record]


def comparisons_of(record: object) -> list[Comparison]:
    return [result for result in _results_of(record) if isinstance(result, Comparison)]


def answers_of(record: object) -> list[Answer]:
    return [result for result in _results_of(record) if isinstance(result, Answer)]


def by_snapshot(comparisons: list[Comparison]) -> list[list[Comparison]]:
    groups: dict[object, list[Comparison]] = {}
    for comparison in comparisons:
        groups.setdefault(id(comparison) if comparison.is_of_versions else comparison.snapshot.id, []).append(
            comparison
        )
    return list(groups.values())


def rows_of(record: object) -> list[Row]:
    if isinstance(record, Trial):
        alone = not record.config.to_dict() and record.verdict is None
        name = wording.BASELINE if alone else wording.label(record.config, type(record.config)())
        return [Row(name, record, None, alone, record.throughput, record.throughput_interval)]
    return [row for group in by_snapshot(comparisons_of(record)) for row in rows(group)]


def rows(finished: list[Comparison], running: Comparison | None = None) -> list[Row]:
    """One baseline and every trial. Trials from other moments join it through their speed-ups."""
    every = [*finished, *([running] if running else [])]
    if not every:
        return []
    latest = next((comparison for comparison in reversed(finished) if comparison.baseline.status == "ok"), every[-1])
    baseline = latest.baseline
    unfinished = latest is running and baseline.status == "cancelled"
    own = f"old {baseline.snapshot.name}" if latest.is_of_versions else wording.BASELINE
    found = [Row(own, baseline, latest, True, baseline.throughput, baseline.throughput_interval, unfinished)]
    for comparison in every:
        for trial in comparison.trials:
            value, spread = trial.throughput, trial.throughput_interval
            if trial.speedup and (reference := baseline.throughput):
                value = trial.speedup * reference
                spread = trial.interval and (trial.interval[0] * reference, trial.interval[1] * reference)
            name = wording.trial_name(trial, baseline)
            unfinished = comparison is running and trial.status == "cancelled"
            found.append(Row(name, trial, comparison, False, value, spread, unfinished))
    return found
