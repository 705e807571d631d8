"""Bars of throughput and memory, a table and a sentence.

A snapshot's comparisons are shown as one, but for curves.
"""

from collections.abc import Callable
from dataclasses import replace

import pandas as pd
from matplotlib.figure import Figure

from workbench.config import Config
from workbench.questions.compare import curve_view
from workbench.questions.compare.curves import Curve, curves_of
from workbench.questions.compare.record import Comparison
from workbench.results.results_file import Results
from workbench.results.trial import Trial, overall_speedup, overall_verdict
from workbench.views import canvas, plots, text, wording
from workbench.views.frame import trial_frame
from workbench.views.quiz import QuizItem
from workbench.views.report import Rendered
from workbench.views.rows import Row
from workbench.views.section import Section, trial_table, without_repeats
from workbench.views.sentence import FAILURES, about, about_baseline
from workbench.views.view import View, results_in

SCALED = (
    "Examples/s is each run's speed-up times the latest baseline, so that runs from different"
    " moments compare."
)
_UNCLEAR = "no clear difference"


def comparisons_of(record: Comparison | Results) -> list[Comparison]:
    return [result for result in results_in(record) if isinstance(result, Comparison)]


def by_snapshot(comparisons: list[Comparison]) -> list[list[Comparison]]:
    groups: dict[object, list[Comparison]] = {}
    for comparison in comparisons:
        stands_alone = comparison.is_of_versions or curves_of(comparison)
        key = id(comparison) if stands_alone else comparison.snapshot.id
        groups.setdefault(key, []).append(comparison)
    return list(groups.values())


def rows(
    finished: list[Comparison],
    running: Comparison | None = None,
    mismatch: Callable[[Comparison], str] = lambda _: "",
) -> list[Row]:
    """Return a row for one baseline, and one for every trial.

    A trial's throughput is its speed-up times the latest baseline's, unless `mismatch` says that
    one of the two was measured on something else.
    """
    every = [*finished, running] if running else finished
    if not every:
        return []
    usable = (
        each for each in reversed(finished) if each.baseline.status == "ok" and not mismatch(each)
    )
    latest = next(usable, every[-1])
    baseline = latest.baseline
    unfinished = latest is running and baseline.status == "cancelled"
    name = f"old {baseline.snapshot.name}" if latest.is_of_versions else wording.BASELINE
    reference = baseline.throughput
    interval = baseline.throughput_interval
    baseline_differs = mismatch(latest)
    found = [Row(name, baseline, latest, True, reference, interval, unfinished, baseline_differs)]
    for comparison in every:
        differs = mismatch(comparison)
        own_baseline = baseline if comparison.snapshot == latest.snapshot else comparison.baseline
        for trial in comparison.trials:
            rate = trial.throughput
            interval = trial.throughput_interval
            if trial.speedup and reference and not (differs or baseline_differs):
                rate = trial.speedup * reference
                interval = None
                if trial.interval:
                    interval = (trial.interval[0] * reference, trial.interval[1] * reference)
            name = wording.trial_name(trial, own_baseline)
            unfinished = comparison is running and trial.status == "cancelled"
            found.append(Row(name, trial, comparison, False, rate, interval, unfinished, differs))
    return found


def summary(comparisons: list[Comparison]) -> str:
    """Describe the best trial that is faster; failing that, the only trial, or them all."""
    pairs = [
        (trial, comparison.baseline) for comparison in comparisons for trial in comparison.trials
    ]
    baseline = comparisons[-1].baseline
    if not pairs:
        return about_baseline(baseline)
    curves = _curves_if_alone(comparisons)
    if curves and (knee := curve_view.sentence(curves, baseline)):
        return knee
    faster = [
        (trial, own_baseline)
        for trial, own_baseline in pairs
        if trial.status == "ok" and "faster" in (trial.verdict, overall_verdict(trial))
    ]
    if faster or len(pairs) == 1:
        return about(*max(faster or pairs, key=lambda pair: overall_speedup(pair[0])))
    if baseline.status in FAILURES:
        return about_baseline(baseline)
    return f"None of the {len(pairs)} settings was shown to be faster than the code as written."


def _curves_if_alone(group: list[Comparison]) -> list[Curve]:
    return curves_of(group[0]) if len(group) == 1 else []


def warnings_of(group: list[Comparison]) -> list[str]:
    """Return the warnings. Of those that differ only in their figures, keep the latest."""
    latest = {wording.gist(warning): warning for each in group for warning in each.warnings}
    return list(latest.values())


def _subject(group: list[Comparison]) -> str:
    return wording.subject(group[0].snapshot, group[0].machine)


def plot_of(group: list[Comparison], every: list[Row], least_rows: int = 1) -> tuple[Figure, str]:
    """Return the curves of a lone sweep, or else bars of these rows; and their description."""
    curves = _curves_if_alone(group)
    if curves and group[0].baseline.status not in FAILURES:
        return curve_view.figure(curves, group[0].baseline), curve_view.description(curves)
    return plots.figure(every, least_rows), plots.BARS


def section(
    group: list[Comparison], every: list[Row], picture: str = "", sentence: str = ""
) -> Section:
    notes = [SCALED] if len(group) > 1 else []
    shown = Section(
        "Comparison", sentence or summary(group), picture, tables=trial_table(every), notes=notes
    )
    return without_repeats(shown, warnings_of(group))


def part(
    group: list[Comparison],
    every: list[Row],
    stamp: str = "",
    drawn: tuple[bytes, str] | None = None,
) -> Rendered:
    """Render a group for a report. `drawn` is a plot with its description, if there is one."""
    if drawn is None:
        figure, description = plot_of(group, every)
        drawn = canvas.png(figure, stamp=stamp), description
    image, description = drawn
    shown = section(group, every, description)
    as_written = every[0].trial.effective
    if as_written != Config():
        knobs = wording.setting_name(as_written)
        shown = replace(shown, method=f"As written, {group[0].snapshot.name} ran with {knobs}.")
    if description != plots.BARS:
        shown = replace(
            shown, title=f"Sweep of {' and '.join(map(wording.knob_within_words, group[0].swept))}"
        )
    return Rendered(shown, _subject(group), image, warnings_of(group), group[-1])


def _quiz_item(trial: Trial, baseline: Trial) -> QuizItem:
    name = wording.trial_name(trial, baseline)
    right = []
    if trial.verdict and trial.status == "ok":
        right.append(trial.verdict if trial.verdict in {"faster", "slower"} else _UNCLEAR)
    return QuizItem(wording.capitalized(name), ["faster", "slower", _UNCLEAR], right)


def _frame(record: Comparison | Results) -> pd.DataFrame:
    return trial_frame([row for comparison in comparisons_of(record) for row in rows([comparison])])


def _figure(record: Comparison | Results) -> Figure:
    every = comparisons_of(record)
    return plot_of(every, [row for group in by_snapshot(every) for row in rows(group)])[0]


def _text(record: Comparison | Results) -> str:
    blocks = []
    for group in by_snapshot(comparisons_of(record)):
        shown = section(group, rows(group))
        closing = [
            *shown.notes,
            shown.sentence,
            *(f"Warning: {warning}" for warning in warnings_of(group)),
        ]
        blocks += [
            _subject(group),
            *map(text.aligned, shown.tables),
            text.plain("\n".join(closing)),
        ]
    return "\n\n".join(blocks)


def _parts(record: Comparison | Results, stamp: str) -> list[Rendered]:
    return [part(group, rows(group), stamp) for group in by_snapshot(comparisons_of(record))]


def _quiz(record: Comparison) -> list[QuizItem]:
    return [_quiz_item(trial, record.baseline) for trial in record.trials]


VIEW = View(frame=_frame, figure=_figure, text=_text, parts=_parts, quiz=_quiz, merges=True)
