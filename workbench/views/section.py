"""The one shape in which every answer is shown, in a notebook, the panel, a terminal and a report."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from workbench.config import Config
from workbench.results.finding import Finding
from workbench.results.trial import Trial
from workbench.views import wording
from workbench.views.rows import COLUMNS, Row


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    remarks: Sequence[str] = ()  # one for each row
    folded: str = ""  # if set, a page hides the table until these words are clicked


@dataclass(frozen=True)
class Section:
    title: str
    sentence: str
    picture: str = ""  # the plot's alt text; empty if there is nothing to draw
    findings: Sequence[Finding] = ()
    code: str = ""
    tables: Sequence[Table] = ()
    notes: Sequence[str] = field(default_factory=list)
    method: str = ""
    is_only_code: bool = False  # a report then shows it among the code to paste, and not as a result

    @property
    def code_title(self) -> str:
        """The heading of this section's code in a report, which gathers all code in one place."""
        return self.sentence if self.is_only_code else f"From {self.title}:"


def trial_rows(baseline: Trial | None, trials: Sequence[Trial], examined: Config) -> list[Row]:
    """Rows whose throughput is the speed-up times the baseline's. Labels name what differs from `examined`."""
    rows = []
    if baseline:
        name = wording.setting_name(baseline.config)
        rows.append(Row(name, baseline, None, True, baseline.throughput, baseline.throughput_interval))
    for trial in trials:
        own = {name: value for name, value in trial.config.to_dict().items() if value != getattr(examined, name)}
        scaled = trial.speedup * baseline.throughput if trial.speedup and baseline and baseline.throughput else None
        rows.append(Row(wording.label(Config(**own), Config()), trial, None, False, scaled or trial.throughput, None))
    return rows


def trial_table(rows: Sequence[Row], folded: str = "") -> list[Table]:
    remarks = [" ".join(row.remarks) for row in rows]
    return [Table(COLUMNS, [row.cells for row in rows], remarks, folded)] if rows else []
