"""The winner, what each of its knobs is worth, and the front of throughput against memory."""

from collections.abc import Iterable
from dataclasses import replace
from math import inf
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.config import Config
from workbench.config.on_calls import on_the_step
from workbench.questions.tune.record import Tuning
from workbench.results.trial import Trial, overall_speedup
from workbench.views import canvas, job_parts, script_parts, sentence, wording
from workbench.views.frame import trial_frame
from workbench.views.quiz import QuizItem, which_range
from workbench.views.rows import Row
from workbench.views.section import Section, Table, trial_rows, trial_table
from workbench.views.view import answer_view

_PICTURE = (
    "Throughput against memory for each setting, and bars of each knob's worth. The tables have the"
    " numbers."
)
_OF_PATCH = "The patched script was timed in the same way."
_COVERS = ("Timeline", "Diagnosis", "Estimate")
_WORTHWHILE = 1.15  # a setting whose interval reaches this is an open call
_METHOD = (
    "Settings raced the best so far in short heats, and losers left after three turns. The winner"
    " ran without each of its knobs, kept those whose gain was shown, and was measured again in"
    " fresh workers. A knob's worth is the training's speed with it over that without."
)


def _rows(record: Tuning) -> list[Row]:
    return trial_rows(
        record.baseline, sorted(record.trials, key=lambda trial: -overall_speedup(trial)), Config()
    )


def _worth(record: Tuning) -> list[tuple[str, float, tuple[float, float] | None]]:
    """Return the label, the gain and its interval for each of the winner's knobs, largest first."""
    assert record.best
    values = record.best.config.to_dict()
    return [
        (wording.setting(name, values.get(name)), gain, record.contribution_intervals.get(name))
        for name, gain in sorted(record.contributions.items(), key=lambda item: -item[1])
    ]


def section(record: Tuning) -> Section:
    best = record.best
    words = [record.message]
    tables = []
    notes = []
    tried = wording.counted(len(record.trials), "setting")
    if best and record.baseline and best.config != Config():
        words += _about_winner(record, best, record.baseline)
        rows = [(name, *wording.ratio(gain, interval)) for name, gain, interval in _worth(record)]
        if rows:
            columns = ("Knob", "Worth", "95% interval")
            tables.append(Table("What each knob is worth", columns, rows, folded=True))
        if record.break_even_step:
            notes.append(f"The winner is ahead from step {record.break_even_step:,} on.")
    elif best and record.status == "ok":
        words += _nothing_won(record, tried)
        words += [script_parts.sentence(record.script)] if record.script else []
    if best and best.job and not record.script:
        notes += job_parts.notes(best.job)
    for script, title in ((record.script, "as written"), (record.patched_script, "patched")):
        if script:
            table = script_parts.table(script, folded=True)
            named = (f"Line, {title}", *table.columns[1:])
            tables.append(replace(table, title=f"The script by line, {title}", columns=named))
    notes += script_parts.notes(record.script) if record.script else []
    took = f"{record.seconds:.0f} s, of a budget of {record.budget:g} s"
    notes.append(f"It tried {tried} in {took}." if record.trials else f"It took {took}.")
    for check in record.checks:
        setting = wording.setting_name(check.config)
        notes.append(f"Check of {setting}: {check.verdict}; {check.reason or check.message}.")
    if _has_bursts(record) or record.trials:
        tables += trial_table(_rows(record), "Every setting that was tried", folded=True)
    picture = _PICTURE if _has_front(record) or record.patched_script else ""
    methods = [_METHOD] if record.trials or not record.script else []
    methods += [f"{script_parts.METHOD} {_OF_PATCH}"] if record.script else []
    said = " ".join(filter(None, words))
    shown = Section("Tuning", said, picture, (), record.code, tables, notes, " ".join(methods))
    gain = (record.speedup or 1.0) if record.code else 1.0
    return replace(shown, gain=gain, covers=_COVERS if record.code else ())


def _has_bursts(record: Tuning) -> bool:
    return any(trial.speedup for trial in record.trials)


def _has_front(record: Tuning) -> bool:
    """One setting and the baseline are two points, which the sentence says better."""
    return sum(bool(trial.speedup) for trial in record.trials) > 1


def _about_winner(record: Tuning, best: Trial, baseline: Trial) -> list[str]:
    before = record.script
    after = record.patched_script
    if not (before and after and record.speedup):
        return [sentence.about(best, baseline, job_leads=True)]
    ratio, interval = wording.ratio(record.speedup, record.interval)
    subject = f"the part of {before.name} that was timed" if before.left_out else before.name
    if before.is_upper_bound:
        subject += script_parts.WITHOUT_A_STOP
    words = [
        f"With {wording.setting_name(best.config)}, {subject} takes about"
        f" {wording.duration(after.total)} instead of {wording.duration(before.total)}: {ratio}"
        f" ({interval})."
    ]
    if on_the_step(best.config) != Config():
        words.append(sentence.about_step(best, baseline))
    return words


def _nothing_won(record: Tuning, tried: str) -> list[str]:
    """Return the sentences for a search without a winner: whether it could tell, and what next."""
    measured = [
        trial
        for trial in record.trials
        if trial.status == "ok" and trial.config.to_dict().keys() - trial.ignored
    ]
    if not record.trials and record.script:
        words = ["No knob shortens this script. `diagnose` says what would."]
    elif doubts := _doubts(record, measured):
        words = [
            f"It could not tell whether anything helps: {tried} tried, and {', and '.join(doubts)}."
            " Give it a larger budget, with nothing else running."
        ]
    else:
        words = [f"Nothing beats the code as written: {tried} tried, and none helps."]
    slow_starters = {
        trial.speedup: trial.config
        for trial in measured
        if trial.speedup and trial.speedup > _WORTHWHILE and overall_speedup(trial) < 1
    }
    if slow_starters:
        name = wording.setting_name(slow_starters[max(slow_starters)])
        words.append(
            f"The steps are faster with {name}, but this training is too short to gain from that."
        )
    if record.left_to_try:
        names = " and ".join(record.left_to_try).replace("_", " ")
        words.append(
            f"Left to try: {names}, which can change what is learnt"
            f" (`knobs={record.left_to_try!r}`)."
        )
    return words


def _doubts(record: Tuning, measured: list[Trial]) -> list[str]:
    """Return the reasons why some setting may yet be faster."""
    doubts = []
    if record.untried:
        doubts.append(f"there was no time for {', '.join(record.untried)}")
    refuted = {check.config for check in record.checks if check.verdict in {"worse", "diverges"}}
    for trial in sorted(measured, key=overall_speedup, reverse=True):
        _, highest = trial.job_interval or trial.interval or (0, inf)
        if overall_speedup(trial) > 1 and highest > _WORTHWHILE and trial.config not in refuted:
            name = wording.setting_name(trial.config)
            doubts.append(f"{name} may be faster, but within the noise")
            break
    return doubts


def figure(record: Tuning) -> Figure:
    heights = {"ss": 1.5} if record.patched_script else {}
    if _has_front(record) or not heights:
        heights["ab"] = 3.0
    drawn, axes = canvas.picture(
        sum(heights.values()),
        list(map(list, heights)),
        width_ratios=[1.25, 1],
        height_ratios=list(heights.values()),
    )
    if record.script and record.patched_script:
        script_parts.draw_both(axes["s"], record.script, record.patched_script)
    if "a" not in axes:
        return drawn
    _draw_front(axes["a"], record)
    if record.best and record.contributions:
        names, gains, intervals = zip(*_worth(record), strict=True)
        notes = [ratio for ratio, _ in map(wording.ratio, gains, intervals)]
        layers = [(gains, canvas.BLUE, "")]
        canvas.bars(
            axes["b"], "What each knob is worth (×)", names, layers, notes, intervals, slots=5
        )
        axes["b"].axvline(1, color=canvas.GREY, linewidth=1)
    else:
        won = record.best and on_the_step(record.best.config) != Config()
        why = "Not measured. A larger budget leaves time for it." if won else "No setting won."
        canvas.empty_plot(axes["b"], "What each knob is worth", why)
    return drawn


def _draw_front(axes: Axes, record: Tuning) -> None:
    # Megabytes and examples per second, by the id of the trial.
    points = {
        id(row.trial): (row.trial.peak / 1e6, row.throughput or 0)
        for row in _rows(record)
        if row.trial.speedup and row.trial.peak
    }
    if not points:
        canvas.empty_plot(axes, "Throughput against memory", "Not measured.")
        return

    def scatter(trials: Iterable[Trial | None], **style: Any) -> None:
        chosen = [points[id(trial)] for trial in trials if id(trial) in points]
        if chosen:
            axes.scatter(*zip(*chosen, strict=True), **style)

    measured = [trial for trial in record.trials if trial.provenance == "measured"]
    others = [trial for trial in record.trials if trial.provenance != "measured"]
    dot = {"s": 22, "edgecolors": canvas.SKY}
    scatter(measured, **dot, facecolors=canvas.SKY, label="tried")
    scatter(others, **dot, facecolors="none", label="tried (extrapolated or emulated)")
    front = [points[id(trial)] for trial in record.front]
    axes.step(
        *zip(*front, strict=True), where="post", color=canvas.BLUE, linewidth=1, label="front"
    )
    scatter([record.baseline], zorder=3, color=canvas.GREY, label=wording.BASELINE)
    winner = [trial for trial in record.trials if _is_winner(trial, record)]
    scatter(winner, zorder=3, color=canvas.BLUE, marker="*", s=150, label="winner")
    limit = (record.max_memory or inf) / 1e6
    if limit < 2 * max(megabytes for megabytes, _ in points.values()):
        axes.axvline(limit, color=canvas.RED, linestyle="--", linewidth=1, label="memory limit")
    canvas.style(axes, "Throughput (examples/s)", "peak memory (MB)")
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
    axes.set(xlim=(0, axes.get_xlim()[1] * 1.05), ylim=(0, axes.get_ylim()[1] * 1.05))
    canvas.legend(axes, "upper left")


def _is_winner(trial: Trial, record: Tuning) -> bool:
    """The winner's Config also has the knobs on calls, which no trial has."""
    return record.best is not None and trial.config == on_the_step(record.best.config)


def frame(record: Tuning) -> pd.DataFrame:
    rows = _rows(record)
    return trial_frame(rows).assign(
        best=[_is_winner(row.trial, record) for row in rows],
        front=[row.trial in record.front for row in rows],
    )


def quiz(record: Tuning) -> list[QuizItem]:
    spans = {"under 1.5×": (0, 1.5), "1.5× to 3×": (1.5, 3.0), "over 3×": (3, inf)}
    gain = (record.script_interval or record.best.interval or (1.0, 1.0)) if record.best else None
    return [which_range("What speed-up does the search find?", spans, gain)]


VIEW = answer_view(section, figure, frame, quiz)
