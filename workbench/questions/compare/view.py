"""Bars of throughput and memory, a table and a sentence. Comparisons of one snapshot are shown as one."""

from collections.abc import Callable

import pandas as pd
from matplotlib.figure import Figure

from workbench.questions.compare.record import Comparison
from workbench.results.results_file import Results
from workbench.results.trial import Trial, overall_speedup, overall_verdict
from workbench.views import canvas, pages, plots, text, wording
from workbench.views.frame import trial_frame
from workbench.views.quiz import QuizItem
from workbench.views.report import Part
from workbench.views.rows import Row
from workbench.views.section import Section, trial_table
from workbench.views.sentence import FAILURES, about, about_baseline
from workbench.views.view import View, results_in

SCALED = "Examples/s is each run's speed-up times the latest baseline, so that runs from different moments compare."
_BARS = "Bars of throughput and peak memory for each setting. The table below has the same numbers."
_UNCLEAR = "no clear difference"


def comparisons_of(record: Comparison | Results) -> list[Comparison]:
    return [result for result in results_in(record) if isinstance(result, Comparison)]


def by_snapshot(comparisons: list[Comparison]) -> list[list[Comparison]]:
    groups: dict[object, list[Comparison]] = {}
    for comparison in comparisons:
        key = id(comparison) if comparison.is_of_versions else comparison.snapshot.id
        groups.setdefault(key, []).append(comparison)
    return list(groups.values())


def rows(
    finished: list[Comparison], running: Comparison | None = None, mismatch: Callable[[Comparison], str] = lambda _: ""
) -> list[Row]:
    """One baseline and every trial. A trial's throughput is its speed-up times the latest baseline's, unless
    `mismatch` says that one of the two was measured on something else."""
    every = [*finished, *([running] if running else [])]
    if not every:
        return []
    usable = (each for each in reversed(finished) if each.baseline.status == "ok" and not mismatch(each))
    latest = next(usable, every[-1])
    baseline = latest.baseline
    unfinished = latest is running and baseline.status == "cancelled"
    own = f"old {baseline.snapshot.name}" if latest.is_of_versions else wording.BASELINE
    rates = baseline.throughput, baseline.throughput_interval
    found = [Row(own, baseline, latest, True, *rates, unfinished, mismatch(latest))]
    for comparison in every:
        differs = mismatch(comparison)
        for trial in comparison.trials:
            value, spread = trial.throughput, trial.throughput_interval
            if trial.speedup and (reference := baseline.throughput) and not (differs or mismatch(latest)):
                value = trial.speedup * reference
                spread = trial.interval and (trial.interval[0] * reference, trial.interval[1] * reference)
            name = wording.trial_name(
                trial, baseline if comparison.snapshot == latest.snapshot else comparison.baseline
            )
            unfinished = comparison is running and trial.status == "cancelled"
            found.append(Row(name, trial, comparison, False, value, spread, unfinished, differs))
    return found


def summary(comparisons: list[Comparison]) -> str:
    """A sentence about the best trial that is faster; failing that, about the only trial, or about them all."""
    pairs = [(trial, comparison.baseline) for comparison in comparisons for trial in comparison.trials]
    baseline = comparisons[-1].baseline
    if not pairs:
        return about_baseline(baseline)
    faster = [pair for pair in pairs if "faster" in (pair[0].verdict, overall_verdict(pair[0]))]
    faster = [pair for pair in faster if pair[0].status == "ok"]
    if faster or len(pairs) == 1:
        return about(*max(faster or pairs, key=lambda pair: overall_speedup(pair[0])))
    if baseline.status in FAILURES:
        return about_baseline(baseline)
    return f"None of the {len(pairs)} settings was shown to be faster than the code as written."


def _warnings(group: list[Comparison]) -> list[str]:
    return list(dict.fromkeys(warning for comparison in group for warning in comparison.warnings))


def _subject(group: list[Comparison]) -> str:
    return wording.subject(group[0].snapshot, group[0].machine)


def group_html(every: list[Row], group: list[Comparison], image: bytes | None = None) -> str:
    caption = SCALED if len(group) > 1 else ""
    return pages.trials_html(every, image, _subject(group), summary(group), caption, _warnings(group))


def _part(group: list[Comparison], stamp: str) -> Part:
    every = rows(group)
    section = Section("Comparison", summary(group), _BARS, tables=trial_table(every))
    notes = [SCALED] if len(group) > 1 else []
    if own := ", ".join(f"{name}={value}" for name, value in every[0].trial.effective.to_dict().items()):
        notes.append(f"The baseline ran with {own}.")
    image = canvas.png(plots.figure(every), stamp=stamp)
    return Part(section, _subject(group), image, notes, _warnings(group), group[-1])


def _quiz_item(trial: Trial, baseline: Trial) -> QuizItem:
    name, right = wording.trial_name(trial, baseline), []
    if trial.verdict and trial.status == "ok":
        right.append(trial.verdict if trial.verdict in {"faster", "slower"} else _UNCLEAR)
    return QuizItem(name[0].upper() + name[1:], ["faster", "slower", _UNCLEAR], right)


def _frame(record: Comparison | Results) -> pd.DataFrame:
    return trial_frame([row for comparison in comparisons_of(record) for row in rows([comparison])])


def _figure(record: Comparison | Results) -> Figure:
    return plots.figure([row for group in by_snapshot(comparisons_of(record)) for row in rows(group)])


def _text(record: Comparison | Results) -> str:
    blocks = []
    for group in by_snapshot(comparisons_of(record)):
        closing = [SCALED, summary(group)] if len(group) > 1 else [summary(group)]
        closing += [f"Warning: {warning}" for warning in _warnings(group)]
        blocks += [_subject(group), text.trials(rows(group)), "\n".join(closing)]
    return "\n\n".join(blocks)


def _html(record: Comparison | Results) -> str:
    return "".join(group_html(rows(group), group) for group in by_snapshot(comparisons_of(record)))


def _parts(record: Comparison | Results, stamp: str) -> list[Part]:
    return [_part(group, stamp) for group in by_snapshot(comparisons_of(record))]


def _quiz(record: Comparison) -> list[QuizItem]:
    return [_quiz_item(trial, record.baseline) for trial in record.trials]


VIEW = View(frame=_frame, figure=_figure, text=_text, html=_html, parts=_parts, quiz=_quiz, merges=True)
