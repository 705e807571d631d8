"""Several machines side by side: a bar and a cell for each workload, setting and machine."""

import itertools
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.config import Config
from workbench.results.trial import Trial
from workbench.teaching.machines import SideBySide
from workbench.views import canvas, text, wording
from workbench.views.frame import fields_of
from workbench.views.report import Rendered, Report
from workbench.views.rows import Row
from workbench.views.section import Section, Table
from workbench.views.view import View

_COLOURS = (canvas.BLUE, canvas.ORANGE, canvas.GREEN, canvas.PINK, canvas.SKY, canvas.RED)
_PER_TABLE = 4  # machines
_BAR = 0.2  # its height in inches
_MARGINS = 0.65  # inches above and below a workload's bars
_GAP = 0.6  # between two settings, in bars
_MOST_BARS = 150  # in the plot
_BASELINE_KNOBS = (
    "batch_size",
    "precision",
    "xla",
    "steps_per_execution",
    "prefetch",
    "parallel_map",
    "cache",
)
_METHOD = (
    "Each speed-up is over the code as written on the same machine, measured in turns with it."
    " Examples per second are not compared, since no turns were taken between machines. Workloads"
    " are matched by their name and their number of parameters. Where a machine measured a setting"
    " more than once, its latest finished measurement is shown."
)


@dataclass
class _Workload:
    title: str
    settings: dict[str, dict[str, Row]] = field(default_factory=dict)  # by label, then by machine
    # What each machine's baseline ran with.
    written: dict[str, Config] = field(default_factory=dict)

    @property
    def rows(self) -> list[Row]:
        return [row for cells in self.settings.values() for row in cells.values()]


def _workloads(record: SideBySide) -> list[_Workload]:
    found: dict[tuple[str, int | None], _Workload] = {}
    labels: dict[tuple[str, Config], str] = {}
    for recording in record.recordings:
        for trial, baseline in recording.speedups:
            snapshot = baseline.snapshot
            key = snapshot.name, snapshot.parameters
            workload = found.setdefault(key, _Workload(wording.workload(snapshot)))
            workload.written[recording.name] = baseline.effective
            label = _label(trial, baseline, labels)
            cells = workload.settings.setdefault(label, {})
            if trial.status != "cancelled" or recording.name not in cells:
                cells[recording.name] = Row.of(label, trial)
    return list(found.values())


def _label(trial: Trial, baseline: Trial, given: dict[tuple[str, Config], str]) -> str:
    """Name the whole Config, since baselines can differ.

    Configs that read alike get numbers, and separate rows.
    """
    own = trial.snapshot.id == baseline.snapshot.id
    words = wording.label(trial.config, Config()) if own else wording.trial_name(trial, baseline)
    alike = sum(known == words for known, _ in given)
    return given.setdefault((words, trial.config), f"{words} ({alike + 1})" if alike else words)


def _cell(row: Row | None) -> str:
    if row is None:
        return "not measured"
    if not row.trial.speedup:
        return row.verdict
    ratio, interval = wording.ratio(row.trial.speedup, row.trial.interval)
    verdict = ", ".join([row.verdict, *row.tags])
    return f"{ratio} ({interval})\n{verdict}" if interval else f"{ratio}\n{verdict}"


def _sentence(workloads: list[_Workload], machines: list[str]) -> str:
    if len(machines) == 1:
        return f"Only {machines[0]} is shown. Add the results of another machine to compare."
    settings = [each for workload in workloads for each in workload.settings.items()]
    if all(len(cells) == 1 for _, cells in settings):
        return (
            "No setting was measured on more than one of these machines. Run the same comparison on"
            " each."
        )
    everywhere = []
    opposed = []
    for label, cells in settings:
        faster = [name for name, row in cells.items() if row.final_verdict == "faster"]
        slower = [name for name, row in cells.items() if row.final_verdict == "slower"]
        if len(faster) == len(machines):
            everywhere.append(label)
        if faster and slower:
            opposed.append(f"{label} (faster on {faster[0]}, slower on {slower[0]})")
    if everywhere:
        words = f"Faster on all {len(machines)} machines: {'; '.join(everywhere)}."
    else:
        words = f"No setting was shown to be faster on all {len(machines)} machines."
    if opposed:
        words += f" It depends on the machine: {'; '.join(opposed)}."
    return words


def _differences(workload: _Workload) -> Iterator[str]:
    """Yield notes on baselines that differ, as when Keras turns XLA on for a GPU."""
    for knob in _BASELINE_KNOBS:
        values = {
            name: value
            for name, own in workload.written.items()
            if (value := getattr(own, knob)) is not None
        }
        if len(set(values.values())) > 1:
            each = [f"{wording.setting(knob, value)} on {name}" for name, value in values.items()]
            yield f"The baselines of {workload.title} differ: {', '.join(each)}."


def section(record: SideBySide) -> Section:
    workloads = _workloads(record)
    machines = [recording.name for recording in record.recordings]
    groups = [machines[first : first + _PER_TABLE] for first in range(0, len(machines), _PER_TABLE)]
    tables = []
    for workload, group in itertools.product(workloads, groups):
        rows = [
            (label, *(_cell(cells.get(name)) for name in group))
            for label, cells in workload.settings.items()
        ]
        tables.append(Table(workload.title, ("Setting", *group), rows))
    notes = [note for workload in workloads for note in _differences(workload)]
    if sum(len(workload.rows) for workload in workloads) > _MOST_BARS:
        notes.append(f"The plot stops after about {_MOST_BARS} bars. The tables have them all.")
    notes += [
        f"{each.name} was recorded on {wording.hardware(each.machine)}."
        for each in record.recordings
    ]
    picture = "Bars of each setting's speed-up on each machine. The tables have the same numbers."
    return Section(
        "Side by side",
        _sentence(workloads, machines),
        picture,
        tables=tables,
        notes=notes,
        method=_METHOD,
    )


def _charted(workloads: list[_Workload]) -> list[_Workload]:
    """Return the workloads with as many of their settings as the plot has room for."""
    kept = []
    bars = 0
    for workload in workloads:
        settings = {}
        for label, cells in workload.settings.items():
            if bars < _MOST_BARS:
                settings[label] = cells
                bars += len(cells)
        if settings:
            kept.append(_Workload(workload.title, settings))
    return kept


def figure(record: SideBySide) -> Figure:
    workloads = _charted(_workloads(record))
    names = [recording.name for recording in record.recordings]
    colours = dict(zip(names, itertools.cycle(_COLOURS)))
    slots = [len(each.rows) + _GAP * len(each.settings) for each in workloads]
    height = sum(slots) * _BAR + len(slots) * _MARGINS
    mosaic = [[index] for index in range(len(workloads))]
    drawn, axes = canvas.picture(height, mosaic, height_ratios=slots)
    for index, workload in enumerate(workloads):
        _draw(axes[index], workload, colours)
    return drawn


def _draw(axes: Axes, workload: _Workload, colours: dict[str, str]) -> None:
    reach = max(1.0, *(row.trial.speedup or 0 for row in workload.rows))
    y = 0.0
    middles = []
    for cells in workload.settings.values():
        middles.append(y + (len(cells) - 1) / 2)
        for name, row in cells.items():
            speedup = row.trial.speedup or 0
            hatch = "" if row.trial.provenance == "measured" else "///"
            axes.barh(
                y, speedup, 0.85, color=colours[name], hatch=hatch, edgecolor="white", linewidth=0
            )
            low, high = row.trial.interval or (speedup, speedup)
            end = min(high, 1.2 * reach)
            axes.plot([low, end], [y, y], color=canvas.INK, linewidth=1)
            canvas.write(axes, max(end, 1) + 0.02 * reach, y, _annotation(name, row), "left")
            y += 1
        y += _GAP
    title = canvas.printable(f"{workload.title}: speed-up over each machine's baseline")
    canvas.style(axes, title, grid="x")
    axes.axvline(1, color=canvas.GREY, linewidth=1.5)
    axes.set(xlim=(0, 1.9 * reach), ylim=(y - 0.8, -0.8))
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}×")
    canvas.label_rows(axes, middles, list(workload.settings))


def _annotation(machine: str, row: Row) -> str:
    words = [wording.ratio(row.trial.speedup, row.trial.interval)[0]] if row.trial.speedup else []
    if row.final_verdict not in {"faster", "slower"}:
        words.append(row.verdict)
    return f"{textwrap.shorten(machine, 30, placeholder='…')}: {', '.join(words + row.tags)}"


def frame(record: SideBySide) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "workload": workload.title,
            "setting": label,
            "machine": name,
            **fields_of(row.trial, "status", "speedup"),
            **dict(zip(("low", "high"), row.trial.interval or (None, None), strict=True)),
            **fields_of(row.trial, "verdict", "provenance", "ignored"),
        }
        for workload in _workloads(record)
        for label, cells in workload.settings.items()
        for name, row in cells.items()
    )


def _text(record: SideBySide) -> str:
    return text.section(section(record), "")


def _parts(record: SideBySide, stamp: str) -> list[Rendered]:
    subject = wording.counted(len(record.recordings), "machine")
    return [Rendered(section(record), subject, canvas.png(figure(record), stamp=stamp))]


def _report(record: SideBySide) -> Report:
    facts = [
        (each.name, f"{wording.hardware(each.machine)}; {wording.versions(each.machine)}")
        for each in record.recordings
    ]
    return Report("Training speed on several machines", _parts(record, ""), facts)


VIEW = View(frame=frame, figure=figure, text=_text, parts=_parts, report=_report)
