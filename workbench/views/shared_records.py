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


def _in_order(record: Results) -> list[Result]:
    """The results, starting with those whose view merges them into one block (the comparisons)."""
    return sorted(results_in(record), key=lambda result: not view_of(result).merges)


def _blocks(record: Results) -> list[tuple[View, Result | Results]]:
    views = [(view_of(result), result) for result in results_in(record)]
    merging = dict.fromkeys(view for view, _ in views if view.merges)
    blocks: list[tuple[View, Result | Results]] = [(view, record) for view in merging]
    blocks += [(view, result) for view, result in views if not view.merges]
    # A fault comes before any speed.
    return sorted(blocks, key=lambda block: not isinstance(block[1], FirstLook))


def _main_block(record: Results) -> list[tuple[View, Result | Results]]:
    """The block that `to_frame` and `plot` show, if any: the comparisons, or else the latest answer."""
    blocks = _blocks(record)
    return [block for block in blocks if block[0].merges][:1] or blocks[-1:]


def _as_rows(trial: Trial) -> list[Row]:
    is_baseline = not trial.config.to_dict() and trial.verdict is None
    name = wording.BASELINE if is_baseline else wording.label(trial.config, Config())
    return [Row(name, trial, None, is_baseline, trial.throughput, trial.throughput_interval)]


def _trial_parts(trial: Trial, stamp: str) -> list[Rendered]:
    rows = _as_rows(trial)
    section = Section("Trial", "", plots.BARS, tables=trial_table(rows, "The run"))
    return [
        Rendered(
            section, wording.workload(trial.snapshot), canvas.png(plots.figure(rows), stamp=stamp)
        )
    ]


def _frame(record: Results) -> DataFrame:
    return next((view.frame(shown) for view, shown in _main_block(record)), DataFrame())


def _figure(record: Results) -> Figure:
    return next((view.figure(shown) for view, shown in _main_block(record)), None) or plots.figure(
        []
    )


def _text(record: Results) -> str:
    return "\n\n".join(view.text(shown) for view, shown in _blocks(record))


def _parts(record: Results, stamp: str) -> list[Rendered]:
    """A part that was measured on another model or data than the latest result, or on other weights, says so."""
    parts = [part for view, shown in _blocks(record) for part in view.parts(shown, stamp)]
    latest = max(reversed(results_in(record)), key=lambda result: result.started, default=None)

    def marked(part: Rendered) -> Rendered:
        if part.result and is_of_other_weights(part.result, record):
            sentence = f"{wording.caveat(part.result, OTHER_WEIGHTS)} {part.section.sentence}"
            part = replace(part, section=replace(part.section, sentence=sentence))
        own, other = (each.snapshot.fingerprint if each else "" for each in (part.result, latest))
        return (
            replace(part, subject=f"{part.subject} · an earlier model or data")
            if own and other not in {own, ""}
            else part
        )

    return list(map(marked, parts))


def _report(record: Results) -> Report:
    every, facts = _in_order(record), []
    for machine in (result.machine for result in every):
        facts += [("Machine", wording.hardware(machine)), ("Versions", wording.versions(machine))]
    facts += [
        ("Snapshot", f"{s.name}, {s.id}, taken {s.taken}")
        for s in (result.snapshot for result in every)
    ]
    names = ", ".join(dict.fromkeys(result.snapshot.name for result in every))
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
    text=lambda trial: text.trials(_as_rows(trial)),
    parts=_trial_parts,
)
