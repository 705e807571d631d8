"""The winner, what each of its knobs is worth, and the front of throughput against memory."""

from math import inf

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.config import Config
from workbench.questions.tune.record import Tuning
from workbench.results.trial import overall_speedup
from workbench.views import canvas, job_parts, sentence, wording
from workbench.views.frame import trial_frame
from workbench.views.quiz import QuizItem, which_range
from workbench.views.rows import Row
from workbench.views.section import Section, Table, trial_rows, trial_table
from workbench.views.view import answer_view

_PICTURE = (
    "Throughput against memory for each setting, and bars of each knob's worth. The tables have the"
    " numbers."
)
_WORTHWHILE = 1.15  # a setting whose interval reaches this is an open call
_METHOD = (
    "Settings raced the best so far in short heats, and losers left after three turns. The winner"
    " ran without each of its knobs, kept those whose gain was shown, and was measured again in"
    " fresh workers. A knob's worth is the job's speed with it over that without."
)


def _rows(record: Tuning) -> list[Row]:
    return trial_rows(
        record.baseline, sorted(record.trials, key=lambda trial: -overall_speedup(trial)), Config()
    )


def _worth(record: Tuning) -> list[tuple[str, float, tuple[float, float] | None]]:
    assert record.best
    ranked = sorted(record.contributions.items(), key=lambda item: -item[1])
    config, intervals = record.best.config.to_dict(), record.contribution_intervals
    return [
        (wording.setting(name, config.get(name)), gain, intervals.get(name))
        for name, gain in ranked
    ]


def section(record: Tuning) -> Section:
    best, tables, notes = record.best, [], []
    words = [record.message]
    tried = wording.counted(len(record.trials), "setting")
    if best and record.baseline and best.config != Config():
        words.append(sentence.about(best, record.baseline, job_leads=True))
        if rows := [
            (name, *wording.ratio(gain, interval)) for name, gain, interval in _worth(record)
        ]:
            tables.append(
                Table(
                    "What each knob is worth", ("Knob", "Worth", "95% interval"), rows, folded=True
                )
            )
        notes += (
            [f"The winner is ahead from step {record.break_even_step:,} on."]
            if record.break_even_step
            else []
        )
    elif best and record.status == "ok":
        words += _nothing_won(record, tried)
    notes += job_parts.notes(best.job) if best and best.job else []
    notes.append(f"It tried {tried} in {record.seconds:.0f} s, of a budget of {record.budget:g} s.")
    for check in record.checks:
        outcome = f"{check.verdict}; {check.reason or check.message}"
        notes.append(f"Check of {wording.setting_name(check.config)}: {outcome}.")
    tables += trial_table(_rows(record), "Every setting that was tried", folded=True)
    picture = _PICTURE if any(trial.speedup for trial in record.trials) else ""
    return Section(
        "Tuning", " ".join(filter(None, words)), picture, (), record.code, tables, notes, _METHOD
    )


def _nothing_won(record: Tuning, tried: str) -> list[str]:
    measured = [trial for trial in record.trials if trial.status == "ok" and trial.speedup]
    measured = [
        trial for trial in measured if not trial.config.to_dict().keys() <= trial.ignored.keys()
    ]
    refuted = {check.config for check in record.checks if check.verdict in {"worse", "diverges"}}
    open_calls = [t for t in measured if overall_speedup(t) > 1 and t.config not in refuted]
    open_calls = [
        t for t in open_calls if (t.job_interval or t.interval or (0, inf))[1] > _WORTHWHILE
    ]
    doubts = [f"there was no time for {', '.join(record.untried)}"] if record.untried else []
    if open_calls:
        closest = max(open_calls, key=overall_speedup)
        doubts.append(f"{wording.setting_name(closest.config)} may be faster, but within the noise")
    if doubts:
        words = [
            f"It could not tell whether anything helps: {tried} tried, and {', and '.join(doubts)}."
        ]
        words.append("Give it a larger budget, with nothing else running.")
    else:
        words = [f"Nothing beats the code as written: {tried} tried, and none helps."]
    if unpaid := [
        trial
        for trial in measured
        if (trial.speedup or 0) > _WORTHWHILE and overall_speedup(trial) < 1
    ]:
        name = wording.setting_name(max(unpaid, key=lambda trial: trial.speedup or 0).config)
        words.append(
            f"The steps are faster with {name}, but this job is too short to gain from that."
        )
    if record.left_to_try:
        what = " and ".join(name.replace("_", " ") for name in record.left_to_try)
        words.append(
            f"Left to try: {what}, which can change what is learnt"
            f" (`knobs={record.left_to_try!r}`)."
        )
    return words


def figure(record: Tuning) -> Figure:
    drawn, axes = canvas.picture(3.0, "ab", width_ratios=[1.25, 1])
    _front(axes["a"], record)
    if record.best and record.contributions:
        names, gains, intervals = zip(*_worth(record), strict=True)
        notes = [
            wording.ratio(gain, interval)[0]
            for gain, interval in zip(gains, intervals, strict=True)
        ]
        layers = [(gains, canvas.BLUE, "")]
        canvas.bars(
            axes["b"], "What each knob is worth (×)", names, layers, notes, intervals, slots=5
        )
        axes["b"].axvline(1, color=canvas.GREY, linewidth=1)
    else:
        won = record.best and record.best.config != Config()
        why = "Not measured. A larger budget leaves time for it." if won else "No setting won."
        canvas.empty_plot(axes["b"], "What each knob is worth", why)
    return drawn


def _front(axes: Axes, record: Tuning) -> None:
    measured = [row for row in _rows(record) if row.trial.speedup and row.trial.peak]
    points = {id(row.trial): ((row.trial.peak or 0) / 1e6, row.throughput or 0) for row in measured}
    if not points:
        canvas.empty_plot(axes, "Throughput against memory", "Not measured.")
        return
    for real, name in ((True, "tried"), (False, "tried (extrapolated or emulated)")):
        chosen = [
            points[id(t)]
            for t in record.trials
            if id(t) in points and (t.provenance == "measured") == real
        ]
        if chosen:
            x, y = zip(*chosen, strict=True)
            axes.scatter(
                x,
                y,
                s=22,
                edgecolors=canvas.SKY,
                facecolors=canvas.SKY if real else "none",
                label=name,
            )
    front = [points[id(trial)] for trial in record.front]
    axes.step(
        *zip(*front, strict=True), where="post", color=canvas.BLUE, linewidth=1, label="front"
    )
    if baseline := points.get(id(record.baseline)):
        axes.scatter(*baseline, zorder=3, color=canvas.GREY, label=wording.BASELINE)
    for trial in record.trials:
        if trial == record.best and id(trial) in points:
            axes.scatter(
                *points[id(trial)], zorder=3, color=canvas.BLUE, marker="*", s=150, label="winner"
            )
    if record.max_memory and record.max_memory / 1e6 < 2 * max(x for x, _ in points.values()):
        axes.axvline(
            record.max_memory / 1e6,
            color=canvas.RED,
            linestyle="--",
            linewidth=1,
            label="memory limit",
        )
    canvas.style(axes, "Throughput (examples/s)", "peak memory (MB)")
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
    axes.set(xlim=(0, axes.get_xlim()[1] * 1.05), ylim=(0, axes.get_ylim()[1] * 1.05))
    canvas.legend(axes, "upper left")


def frame(record: Tuning) -> pd.DataFrame:
    rows = _rows(record)
    marks = {
        "best": [row.trial == record.best for row in rows],
        "front": [row.trial in record.front for row in rows],
    }
    return trial_frame(rows).assign(**marks)


def quiz(record: Tuning) -> list[QuizItem]:
    spans = {"under 1.5×": (0, 1.5), "1.5× to 3×": (1.5, 3.0), "over 3×": (3, inf)}
    gain = (record.best.interval or (1.0, 1.0)) if record.best else None
    return [which_range("What speed-up does the search find?", spans, gain)]


VIEW = answer_view(section, figure, frame, quiz)
