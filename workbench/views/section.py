"""The one shape in which every answer is shown, in a notebook, the panel, a terminal and a report."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from workbench.config import Config
from workbench.results.finding import Finding
from workbench.results.trial import Trial
from workbench.views import wording
from workbench.views.rows import COLUMNS, Row


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    remarks: Sequence[str] = ()  # one for each row
    folded: bool = False  # whether the panel hides it until its title is clicked
    classes: Sequence[str] = ()  # of each row, for styles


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
    # A report then shows it among the code to paste, and not as a result.
    is_only_code: bool = False

    @property
    def code_title(self) -> str:
        """The heading of this section's code in a report, which gathers all code in one place."""
        return self.sentence if self.is_only_code else f"From {self.title}:"


def trial_rows(baseline: Trial | None, trials: Sequence[Trial], examined: Config) -> list[Row]:
    """Rows whose throughput is the speed-up times the baseline's.

    Labels name what differs from `examined`.
    """
    rows = []
    if baseline:
        name = wording.setting_name(baseline.config)
        rows.append(
            Row(name, baseline, None, True, baseline.throughput, baseline.throughput_interval)
        )
    for trial in trials:
        own = {
            name: value
            for name, value in trial.config.to_dict().items()
            if value != getattr(examined, name)
        }
        scaled = (
            trial.speedup * baseline.throughput
            if trial.speedup and baseline and baseline.throughput
            else None
        )
        rows.append(
            Row(
                wording.label(Config(**own), Config()),
                trial,
                None,
                False,
                scaled or trial.throughput,
                None,
            )
        )
    return rows


def trial_table(rows: Sequence[Row], title: str = "The runs", folded: bool = False) -> list[Table]:
    """A remark that several rows share stands under the first, and the others refer to that."""
    cells, remarks, first_with = [], [], dict[str, str]()
    for row, (label, rest) in zip(
        rows, wording.shortened([row.label for row in rows]), strict=True
    ):
        words = [f"Also {rest}."] if rest else []
        for remark in dict.fromkeys(row.remarks):
            pointer = f"See {first_with[remark]}." if remark in first_with else remark
            words.append(min(remark, pointer, key=len))
            first_with.setdefault(remark, label)
        cells.append(row.cells(label))
        remarks.append(" ".join(dict.fromkeys(words)))
    classes = [f"wb-run wb-{row.verdict.replace(' ', '-')}" for row in rows]
    return [Table(title, COLUMNS, cells, remarks, folded, classes)] if rows else []


def without_repeats(section: Section, warnings: Sequence[str]) -> Section:
    """What the sentence, a finding or a warning says is not said again in a note, or under a table's only such row."""
    said = " ".join(
        [section.sentence, *(finding.message for finding in section.findings), *warnings]
    )

    def pruned(table: Table) -> Table:
        is_referred_to = any(
            f"See {row[0]}" in remark for row in table.rows for remark in table.remarks
        )
        kept = [remark if is_referred_to or remark not in said else "" for remark in table.remarks]
        return replace(table, remarks=kept)

    notes = [note for note in dict.fromkeys(section.notes) if note not in said]
    return replace(section, tables=list(map(pruned, section.tables)), notes=notes)
