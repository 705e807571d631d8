"""What a report says, whatever its format: the conclusion, the code to paste, each result, and how it was measured."""

from dataclasses import dataclass

from workbench.results.answer import Answer
from workbench.results.context import Machine
from workbench.results.trial import Comparison
from workbench.teaching import machines_view as machines
from workbench.teaching.machines import SideBySide
from workbench.views import canvas, plots, wording
from workbench.views.rows import SCALED, answers_of, by_snapshot, comparisons_of, rows
from workbench.views.section import Section, trial_table
from workbench.views.sentence import summary
from workbench.views.view import view_of

_COMPARISON = "Comparison"
_BARS = "Bars of throughput and peak memory for each setting. The table below has the same numbers."
_TURNS = (
    "Each setting trained a copy of the model in a process of its own, taking short turns with the code as written, so "
    "that the machine's drift cancels. Throughput is that of training from the second epoch on, without validation or "
    "callbacks. A setting is faster or slower when its 95% interval lies beyond ±2%, and the same when it lies within "
    "±5%. Peak memory is the high-water mark of the whole process, or of the GPU where one trained. Start-up is the "
    "time to the first finished step. Batch size, precision and strategy also change what a model learns, which bursts "
    "do not measure and a check does."
)


@dataclass(frozen=True)
class Part:
    section: Section
    subject: str
    image: bytes  # a PNG; empty if there is nothing to draw
    notes: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Conclusion:
    title: str
    subject: str
    words: str


@dataclass(frozen=True)
class Report:
    title: str
    parts: list[Part]
    facts: list[tuple[str, str]]  # machines, versions and snapshots

    @property
    def conclusions(self) -> list[Conclusion]:
        """The latest of each kind, with its first finding. Where subjects differ, each names its own."""
        latest = {
            (part.section.title, part.subject): part.section for part in self.parts if part.section.title != "Code"
        }
        several = len({subject for _, subject in latest}) > 1
        return [
            Conclusion(
                title,
                subject * several,
                " ".join([section.sentence, *(finding.message for finding in section.findings[:1])]),
            )
            for (title, subject), section in latest.items()
        ]

    @property
    def code(self) -> list[Section]:
        return list({part.section.code: part.section for part in self.parts if part.section.code}.values())

    @property
    def methods(self) -> list[tuple[str, str]]:
        own = ((part.section.title, part.section.method) for part in self.parts if part.section.method)
        return [("Bursts", _TURNS), *dict.fromkeys(own)]


def title_of(result: Answer | Comparison) -> str:
    return _COMPARISON if isinstance(result, Comparison) else view_of(result).section(result).title


def part_of(record: Answer, stamp: str = "") -> Part:
    view = view_of(record)
    section = view.section(record)
    image = canvas.png(view.figure(record), stamp=stamp) if section.picture else b""
    return Part(section, wording.examined(record), image, [*section.notes, *record.notes], record.warnings)


def _compared(group: list[Comparison], stamp: str) -> Part:
    every = rows(group)
    section = Section(_COMPARISON, summary(group), _BARS, tables=trial_table(every))
    own = ", ".join(f"{name}={value}" for name, value in every[0].trial.effective.to_dict().items())
    notes = [SCALED] * (len(group) > 1) + [f"The baseline ran with {own}."] * bool(own)
    warnings = list(dict.fromkeys(warning for comparison in group for warning in comparison.warnings))
    subject = wording.subject(group[0].snapshot, group[0].machine)
    return Part(section, subject, canvas.png(plots.figure(every), stamp=stamp), notes, warnings)


def parts_of(record: object, stamp: str = "") -> list[Part]:
    """`stamp` is written into each picture."""
    if isinstance(record, SideBySide):
        section, subject = machines.section(record), wording.counted(len(record.recordings), "machine")
        return [Part(section, subject, canvas.png(machines.figure(record), stamp=stamp), list(section.notes), [])]
    compared = [_compared(group, stamp) for group in by_snapshot(comparisons_of(record))]
    return [*compared, *(part_of(answer, stamp) for answer in answers_of(record))]


def _versions(machine: Machine) -> str:
    return ", ".join(f"{name} {version}" for name, version in machine.versions.items())


def report_of(record: object) -> Report:
    if isinstance(record, SideBySide):
        facts = [(one.name, f"{wording.hardware(one.machine)}; {_versions(one.machine)}") for one in record.recordings]
        return Report("Training speed on several machines", parts_of(record), facts)
    every: list[Comparison | Answer] = [*comparisons_of(record), *answers_of(record)]
    facts = []
    for machine in (result.machine for result in every):
        facts += [("Machine", wording.hardware(machine)), ("Versions", _versions(machine))]
    facts += [("Snapshot", f"{s.name}, {s.id}, taken {s.taken}") for s in (result.snapshot for result in every)]
    names = ", ".join(dict.fromkeys(result.snapshot.name for result in every))
    return Report(f"Training speed: {names}", parts_of(record), list(dict.fromkeys(facts)))
