"""Where a step's time goes, and the fixes that were tried."""

import pandas as pd
from matplotlib.figure import Figure

from workbench.questions.diagnose.ceilings import ceiling
from workbench.questions.diagnose.record import Diagnosis
from workbench.results.step_times import Split
from workbench.results.trial import Trial
from workbench.views import canvas, findings, job_parts, plots, wording
from workbench.views.frame import finding_frame
from workbench.views.quiz import QuizItem
from workbench.views.rows import short_labels
from workbench.views.section import Section, Table, trial_rows, trial_table
from workbench.views.view import answer_view

_PARTS = {
    "input": ("waiting for input", canvas.ORANGE),
    "overhead": ("launch overhead", canvas.PINK),
    "recompiling": ("compiling again", canvas.RED),
    "compute": ("the model's work", canvas.BLUE),
}
_LIMITS = {
    "input_bound": "input",
    "compute_bound": "compute",
    "overhead_bound": "overhead",
    "balanced": "balanced",
}
_PICTURE = (
    "Bars of the parts of the job and of a step, and of each fix's speed-up. The tables have the"
    " numbers."
)
_METHOD = (
    "The real step took turns with three experiments: the input alone, the model on batches held in"
    " memory, and the same with fused steps. The differences are the parts. Each fix was measured"
    " like any other setting."
)


def _parts(split: Split) -> list[tuple[str, str, float | None, str]]:
    """Each part's label, its colour, its seconds, and its name."""
    shown = [part for part in _PARTS if part != "recompiling" or split.recompiling]
    return [(*_PARTS[part], getattr(split, part), part) for part in shown]


def _shown(seconds: float | None) -> str:
    return (
        "not measured"
        if seconds is None
        else wording.milliseconds(seconds)
        if seconds
        else "none seen"
    )


def section(record: Diagnosis) -> Section:
    split, job = record.split, record.baseline and record.baseline.job
    tables = [job_parts.table(job, folded=True)] if job else []
    if split:
        rows = []
        for label, _, seconds, part in _parts(split):
            most = ceiling(split, part, record.trials) or "see the fixes"
            numbers = (f"{seconds / split.step:.0%}", most) if seconds else ("–", "–")
            rows.append((label, _shown(seconds), *numbers))
        tables.append(
            Table(
                "The parts of a step",
                ("Part of a step", "Time", "Share", "Most to win"),
                rows,
                folded=True,
            )
        )
    if record.stages:
        stages = [
            (wording.stage(stage), stage.place, _shown(stage.seconds)) for stage in record.stages
        ]
        tables.append(
            Table(
                "The stages of the input",
                ("Stage", "Where", "Alone, for a batch"),
                stages,
                folded=True,
            )
        )
    tables += trial_table(
        trial_rows(record.baseline, record.trials, record.config),
        "The fixes that were tried",
        folded=True,
    )
    warnings = wording.counted(
        sum(finding.severity != "info" for finding in record.findings), "warning"
    )
    sentence = record.message
    if split and record.findings and not sentence:
        kind = record.findings[0].kind.replace("_", "-")
        verdict = ", and what limits it could not be told" if split.doubt else f" and is {kind}"
        sentence = f"A step takes {wording.milliseconds(split.step)}{verdict}; {warnings}."
        sentence = f"{job_parts.sentence(job)} {sentence}" if job else sentence
    picture, notes = _PICTURE if split else "", job_parts.notes(job) if job else []
    return Section(
        "Diagnosis",
        sentence,
        picture,
        findings.as_shown(record.findings),
        "",
        tables,
        notes,
        _METHOD,
    )


def figure(record: Diagnosis) -> Figure:
    rows = [
        row
        for row in trial_rows(record.baseline, record.trials, record.config)
        if row.trial.speedup
    ]
    slots = max(4, len(rows))
    job = record.baseline and record.baseline.job
    drawn, axes = canvas.picture(
        (0.7 + 0.36 * slots) * (1.7 if job else 1), "ja;bb" if job else "ab"
    )
    if job:
        job_parts.draw(axes["j"], job)
    if split := record.split:
        labels, colours, times, _ = zip(*_parts(split), strict=True)
        notes = [f"{seconds / split.step:.0%}" if seconds else _shown(seconds) for seconds in times]
        values = [(seconds or 0) * 1000 for seconds in times]
        canvas.bars(
            axes["a"],
            "A step (ms)",
            labels,
            [(values, colours, "")],
            notes,
            slots=4 if job else slots,
        )
    else:
        canvas.empty_plot(axes["a"], "A step", "Not measured.")
    if len(rows) < 2:
        canvas.empty_plot(axes["b"], "Fixes", "No knob was tried.")
        return drawn
    speedups, intervals = (
        [row.trial.speedup or 0 for row in rows],
        [row.trial.interval for row in rows],
    )
    ratios = [
        wording.ratio(speedup, interval)[0]
        for speedup, interval in zip(speedups, intervals, strict=True)
    ]
    ratios = [ratio + _on_job(row.trial) for row, ratio in zip(rows, ratios, strict=True)]
    notes = [
        "" if row.is_baseline else " ".join([ratio, *row.tags])
        for row, ratio in zip(rows, ratios, strict=True)
    ]
    layers = [(speedups, list(map(plots.colour_of, rows)), "")]
    canvas.bars(
        axes["b"], "Speed-up of the steps (×)", short_labels(rows), layers, notes, intervals, slots
    )
    return drawn


def _on_job(trial: Trial) -> str:
    is_known = trial.job_speedup and trial.job_seconds
    return (
        f" (job {wording.ratio(trial.job_speedup or 1, trial.job_interval)[0]})" if is_known else ""
    )


def frame(record: Diagnosis) -> pd.DataFrame:
    speedups = pd.Series(
        [finding.trial.speedup if finding.trial else None for finding in record.findings]
    )
    return finding_frame(record.findings).assign(speedup=speedups)


def quiz(record: Diagnosis) -> list[QuizItem]:
    right = [_LIMITS[finding.kind] for finding in record.findings if finding.kind in _LIMITS]
    return [
        QuizItem(
            "What limits a step?",
            list(_LIMITS.values()),
            [] if record.split and record.split.doubt else right,
        )
    ]


VIEW = answer_view(section, figure, frame, quiz)
