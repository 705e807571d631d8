"""Where a step's time goes, and the fixes that were tried."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.config.traits import Cost
from workbench.questions.diagnose.limits import ceiling
from workbench.questions.diagnose.record import Diagnosis
from workbench.results.step_times import Split
from workbench.results.trial import Trial
from workbench.views import canvas, findings, job_parts, plots, script_parts, wording
from workbench.views.frame import finding_frame
from workbench.views.quiz import QuizItem
from workbench.views.rows import Row, short_labels
from workbench.views.section import Section, Table, trial_rows, trial_table
from workbench.views.view import answer_view

_PARTS: dict[Cost, tuple[str, str]] = {
    "input": ("waiting for input", canvas.ORANGE),
    "overhead": ("launch overhead", canvas.PINK),
    "recompiling": ("compiling again", canvas.RED),
    "compute": ("the model's work", canvas.BLUE),
}
_LIMITS = ["input", "compute", "overhead", "balanced"]
_PICTURE = (
    "Bars of the parts of the script, of a fit and of a step, and of each fix's speed-up. The"
    " tables have the numbers."
)
_METHOD = (
    "The real step took turns with three experiments: the input alone, the model on batches held in"
    " memory, and the same with fused steps. The differences are the parts. Each fix was measured"
    " like any other setting."
)


def _parts(split: Split) -> list[tuple[str, str, float | None, Cost]]:
    """Return each part's label, its colour, its seconds, and its name."""
    shown = [part for part in _PARTS if part != "recompiling" or split.recompiling]
    return [(*_PARTS[part], getattr(split, part), part) for part in shown]


def _shown(seconds: float | None) -> str:
    if seconds is None:
        return "not measured"
    return wording.milliseconds(seconds) if seconds else "none seen"


def section(record: Diagnosis) -> Section:
    job = record.baseline.job if record.baseline else None
    sentence = record.message or _sentence(record)
    if job and sentence and not record.message:
        sentence = f"{job_parts.sentence(job)} {sentence}"
    tables = [job_parts.table(job, folded=True)] if job else []
    notes = job_parts.notes(job) if job else []
    method = _METHOD if record.split else ""
    if record.script:
        sentence = f"{script_parts.sentence(record.script)} {sentence}".rstrip()
        tables.insert(0, script_parts.table(record.script, folded=bool(record.split)))
        notes += script_parts.notes(record.script)
        method = f"{script_parts.METHOD} {method}".rstrip()
    if record.split:
        tables.append(_table_of_parts(record.split, record.trials))
    if record.stages:
        rows = [(wording.stage(each), each.place, _shown(each.seconds)) for each in record.stages]
        columns = ("Stage", "Where", "Alone, for a batch")
        tables.append(Table("The stages of the input", columns, rows, folded=True))
    tried = trial_rows(record.baseline, record.trials, record.config)
    tables += trial_table(tried, "The fixes that were tried", folded=True)
    return Section(
        "Diagnosis",
        sentence,
        _PICTURE if record.split or record.script else "",
        findings.as_shown(record.findings),
        tables=tables,
        notes=notes,
        method=method,
    )


def _sentence(record: Diagnosis) -> str:
    of_step = [finding for finding in record.findings if finding.seconds is None]
    if not (record.split and of_step):
        return ""
    verdict = f" and is {of_step[0].kind.replace('_', '-')}"
    if record.split.doubt:
        verdict = ", and what limits it could not be told"
    warnings = wording.counted(sum(each.severity != "info" for each in record.findings), "warning")
    return f"A step takes {wording.milliseconds(record.split.step)}{verdict}; {warnings}."


def _table_of_parts(split: Split, trials: list[Trial]) -> Table:
    rows = []
    for label, _, seconds, part in _parts(split):
        share = most = "–"
        if seconds:
            share = f"{seconds / split.step:.0%}"
            most = ceiling(split, part, trials) or "see the fixes"
        rows.append((label, _shown(seconds), share, most))
    columns = ("Part of a step", "Time", "Share", "Most to win")
    return Table("The parts of a step", columns, rows, folded=True)


def figure(record: Diagnosis) -> Figure:
    tried = trial_rows(record.baseline, record.trials, record.config)
    rows = [row for row in tried if row.trial.speedup]
    slots = max(4, len(rows))
    height = 0.7 + 0.36 * slots
    job = record.baseline.job if record.baseline else None
    heights = {}  # of each row of plots, by the letters of its two halves
    if record.script:
        heights["ss"] = script_parts.height(record.script)
    if job:
        heights |= {"ja": 0.85 * height, "bb": 0.85 * height}
    elif record.split or not record.script:
        heights["ab"] = height
    drawn, axes = canvas.picture(
        sum(heights.values()), list(map(list, heights)), height_ratios=list(heights.values())
    )
    if record.script:
        script_parts.draw(axes["s"], record.script)
    if job:
        job_parts.draw(axes["j"], job)
    if "a" in axes:
        _draw_step(axes["a"], record.split, 4 if job else slots)
        _draw_fixes(axes["b"], rows, slots)
    return drawn


def _draw_step(axes: Axes, split: Split | None, slots: int) -> None:
    if not split:
        canvas.empty_plot(axes, "A step", "Not measured.")
        return
    labels, colours, times, _ = zip(*_parts(split), strict=True)
    notes = [f"{seconds / split.step:.0%}" if seconds else _shown(seconds) for seconds in times]
    values = [(seconds or 0) * 1000 for seconds in times]
    canvas.bars(axes, "A step (ms)", labels, [(values, colours, "")], notes, slots=slots)


def _draw_fixes(axes: Axes, rows: list[Row], slots: int) -> None:
    if len(rows) < 2:
        canvas.empty_plot(axes, "Fixes", "No knob was tried.")
        return
    speedups = [row.trial.speedup or 0 for row in rows]
    intervals = [row.trial.interval for row in rows]
    notes = ["" if row.is_baseline else " ".join([_ratios(row.trial), *row.tags]) for row in rows]
    bars = [(speedups, list(map(plots.colour_of, rows)), "")]
    canvas.bars(
        axes, "Speed-up of the steps (×)", short_labels(rows), bars, notes, intervals, slots
    )


def _ratios(trial: Trial) -> str:
    text = wording.ratio(trial.speedup or 0, trial.interval)[0]
    if trial.job_speedup and trial.job_seconds:
        text += f" (in all {wording.ratio(trial.job_speedup, trial.job_interval)[0]})"
    return text


def frame(record: Diagnosis) -> pd.DataFrame:
    speedups = [finding.trial.speedup if finding.trial else None for finding in record.findings]
    return finding_frame(record.findings).assign(speedup=pd.Series(speedups))


def quiz(record: Diagnosis) -> list[QuizItem]:
    is_doubted = record.split and record.split.doubt
    right = [] if is_doubted else findings.right_answers(record.findings, _LIMITS)
    return [QuizItem("What limits a step?", _LIMITS, right)]


VIEW = answer_view(section, figure, frame, quiz)
