"""The views of the records that belong to no one question: `Results` and `Trial`."""

from dataclasses import replace
from typing import Any

from matplotlib.figure import Figure
from pandas import DataFrame

from workbench.config import Config
from workbench.results.base import OTHER_WEIGHTS, Result
from workbench.results.first_look import FirstLook
from workbench.results.results_file import Results, is_of_other_weights
from workbench.results.trial import Trial
from workbench.views import canvas, plots, text, wording
from workbench.views.frame import trial_frame
from workbench.views.report import Rendered, Report
from workbench.views.rows import Row
from workbench.views.section import Section, trial_table
from workbench.views.view import View, results_in, view_of

_Block = tuple[View, Result | Results]


def _in_order(record: Results) -> list[Result]:
    """Return the results, first those whose view merges them into one block: comparisons."""
    return sorted(results_in(record), key=lambda result: not view_of(result).merges)


def _blocks(record: Results) -> list[_Block]:
    """Return each view with what it shows. One that merges its results gets the whole record."""
    blocks: list[_Block] = []
    for result in _in_order(record):
        view = view_of(result)
        if not view.merges:
            blocks.append((view, result))
        elif all(view is not known for known, _ in blocks):
            blocks.append((view, record))
    # A fault comes before any speed.
    return sorted(blocks, key=lambda block: not isinstance(block[1], FirstLook))


def _main_block(record: Results) -> _Block:
    """Return what `to_frame` and `plot` show: the comparisons, or else the latest answer."""
    blocks = _blocks(record)
    return next((block for block in blocks if block[0].merges), blocks[-1])


def _as_rows(trial: Trial) -> list[Row]:
    is_baseline = not trial.config.to_dict() and trial.verdict is None
    name = wording.BASELINE if is_baseline else wording.label(trial.config, Config())
    return [Row.of(name, trial, is_baseline)]


def _trial_parts(trial: Trial, stamp: str) -> list[Rendered]:
    rows = _as_rows(trial)
    section = Section("Trial", "", plots.BARS, tables=trial_table(rows, "The run"))
    image = canvas.png(plots.figure(rows), stamp=stamp)
    return [Rendered(section, wording.workload(trial.snapshot), image)]


def _frame(record: Results) -> DataFrame:
    if not results_in(record):
        return DataFrame()
    view, shown = _main_block(record)
    return view.frame(shown)


def _figure(record: Results) -> Figure:
    if not results_in(record):
        return plots.figure([])
    view, shown = _main_block(record)
    return view.figure(shown)


def _text(record: Results) -> str:
    return "\n\n".join(view.text(shown) for view, shown in _blocks(record))


def _parts(record: Results, stamp: str) -> list[Rendered]:
    parts = [part for view, shown in _blocks(record) for part in view.parts(shown, stamp)]
    return [_marked(part, record) for part in parts]


def _marked(part: Rendered, record: Results) -> Rendered:
    """Say if the part is of other weights, or of another model or data than the latest result."""
    result = part.result
    if result is None:
        return part
    if is_of_other_weights(result, record):
        sentence = f"{wording.caveat(result, OTHER_WEIGHTS)} {part.section.sentence}"
        part = replace(part, section=replace(part.section, sentence=sentence))
    latest = max(reversed(results_in(record)), key=lambda each: each.started)
    own = result.snapshot.fingerprint
    if own and latest.snapshot.fingerprint not in {own, ""}:
        part = replace(part, subject=f"{part.subject} · an earlier model or data")
    return part


def _report(record: Results) -> Report:
    results = _in_order(record)
    facts = []
    for result in results:
        facts.append(("Machine", wording.hardware(result.machine)))
        facts.append(("Versions", wording.versions(result.machine)))
    snapshots = [result.snapshot for result in results]
    facts += [("Snapshot", f"{each.name}, {each.id}, taken {each.taken}") for each in snapshots]
    names = ", ".join(dict.fromkeys(each.name for each in snapshots))
    return Report(f"Training speed: {names}", _parts(record, ""), list(dict.fromkeys(facts)))


def _csv_rows(record: Results) -> list[dict[Any, Any]]:
    return [
        {"result": number, "question": result.kind, **row}
        for number, result in enumerate(_in_order(record), start=1)
        for row in view_of(result).csv_rows(result)
    ]


RESULTS_VIEW = View(
    frame=_frame, figure=_figure, text=_text, parts=_parts, report=_report, csv=_csv_rows
)
TRIAL_VIEW = View(
    frame=lambda trial: trial_frame(_as_rows(trial)),
    figure=lambda trial: plots.figure(_as_rows(trial)),
    text=lambda trial: text.aligned(*trial_table(_as_rows(trial))),
    parts=_trial_parts,
)
