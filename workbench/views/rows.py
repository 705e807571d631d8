"""Records as plain rows, which the table, the plot and the terminal then only have to draw."""

from collections.abc import Sequence
from dataclasses import dataclass

from workbench.results.base import Result
from workbench.results.trial import Trial, Verdict
from workbench.views import wording

COLUMNS = (
    "Setting",
    "Examples/s",
    "Speed-up",
    "95% interval",
    "Verdict",
    "Peak memory",
    "Start-up",
    "Whole job",
)


@dataclass(frozen=True)
class Row:
    label: str
    trial: Trial
    result: Result | None  # the comparison that holds the trial, where the panel can remove it
    is_baseline: bool
    throughput: float | None
    throughput_range: tuple[float, float] | None
    running: bool = False
    mismatch: str = ""  # what else than the present snapshot it was measured on

    @property
    def final_verdict(self) -> Verdict | None:
        """The trial's verdict, once it has finished without a failure. None for a baseline."""
        return (
            None
            if self.running or self.is_baseline or self.trial.status != "ok"
            else self.trial.verdict
        )

    @property
    def verdict(self) -> str:
        """The text of the Verdict column."""
        if self.running:
            return "measuring"
        if self.trial.status != "ok":
            return self.trial.status.replace("_", " ")
        return "baseline" if self.is_baseline else self.trial.verdict or "no baseline"

    @property
    def tags(self) -> list[str]:
        """The caveats that must appear beside the numbers wherever those are shown."""
        provenance = [self.trial.provenance] if self.trial.provenance != "measured" else []
        ignored = [f"{wording.knob(name)} ignored" for name in self.trial.ignored]
        return [*provenance, *ignored, *filter(None, [self.mismatch])]

    @property
    def remarks(self) -> list[str]:
        trial = self.trial
        remarks = [trial.message] if trial.message and not self.running else []
        remarks += [wording.measured_on(self.mismatch)] if self.mismatch else []
        remarks += wording.not_applied(trial.ignored)
        if trial.first_epoch_throughput and trial.first_epoch_throughput != trial.throughput:
            remarks.append(f"First epoch: {wording.rate(trial.first_epoch_throughput)} examples/s.")
        if trial.staleness is not None:
            remarks.append(wording.staleness(trial.staleness))
        if trial.peak_device_memory and trial.peak_host_memory:
            remarks.append(
                f"The peak is the GPU's; the host's is {wording.megabytes(trial.peak_host_memory)}."
            )
        return [*remarks, *trial.notes]

    def cells(self, label: str) -> tuple[str, ...]:
        trial, peak = self.trial, self.trial.peak
        ratio, interval = (
            wording.ratio(trial.speedup, trial.interval) if trial.speedup else ("", "")
        )
        return (
            label + (f" ({trial.provenance})" if trial.provenance != "measured" else ""),
            wording.rate(self.throughput) if self.throughput else "–",
            ratio if ratio and not self.is_baseline else "–",
            interval or "–",
            self.verdict,
            wording.megabytes(peak) if peak else "–",
            f"{trial.startup:.1f} s" if trial.startup else "–",
            wording.duration(trial.job_seconds) if trial.job_seconds else "–",
        )


def short_labels(rows: Sequence[Row]) -> list[str]:
    return [label for label, _ in wording.shortened([row.label for row in rows])]
