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
    "Whole fit",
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

    @classmethod
    def of(cls, label: str, trial: Trial, is_baseline: bool = False) -> "Row":
        """Return the row of a trial, with the throughput that it measured itself."""
        return cls(label, trial, None, is_baseline, trial.throughput, trial.throughput_interval)

    @property
    def final_verdict(self) -> Verdict | None:
        """The trial's verdict, once it has finished without a failure. None for a baseline."""
        if self.running or self.is_baseline or self.trial.status != "ok":
            return None
        return self.trial.verdict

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
        tags = [f"{wording.knob(name)} ignored" for name in self.trial.ignored]
        if self.trial.provenance != "measured":
            tags.insert(0, self.trial.provenance)
        if self.mismatch:
            tags.append(self.mismatch)
        return tags

    @property
    def remarks(self) -> list[str]:
        trial = self.trial
        remarks = [trial.message] if trial.message and not self.running else []
        if self.mismatch:
            remarks.append(wording.measured_on(self.mismatch))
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

    def cells(self, label: str) -> list[str]:
        """Return the text of each of `COLUMNS`."""
        trial = self.trial
        if trial.provenance != "measured":
            label += f" ({trial.provenance})"
        ratio = interval = ""
        if trial.speedup:
            ratio, interval = wording.ratio(trial.speedup, trial.interval)
        return [
            label,
            wording.rate(self.throughput) if self.throughput else "–",
            ratio if ratio and not self.is_baseline else "–",
            interval or "–",
            self.verdict,
            wording.megabytes(trial.peak) if trial.peak else "–",
            f"{trial.startup:.1f} s" if trial.startup else "–",
            wording.duration(trial.job_seconds) if trial.job_seconds else "–",
        ]


def short_labels(rows: Sequence[Row]) -> list[str]:
    return [label for label, _ in wording.shortened([row.label for row in rows])]
