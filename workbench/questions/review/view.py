"""The first screen: the time before and after, three causes, what was checked and what was not."""

import re
from dataclasses import replace
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from workbench.questions.review.record import Review
from workbench.views import canvas, findings, script_parts, text, wording
from workbench.views.frame import finding_frame
from workbench.views.quiz import QuizItem, which_range
from workbench.views.section import Section, Table
from workbench.views.view import answer_view

_MOST_CAUSES = 3
_PICTURE = "The script's time by kind of work, as written and patched. The tables have the numbers."
_METHOD = (
    "The script was timed by line, and its own run was examined for faults in learning. Its slowest"
    " lines were then rewritten, and the knobs that leave learning alone were raced on its largest"
    " training. Each change was run against the version before it, and the patched script was"
    " timed. Nothing of this changed a file. Unless both versions ran at full length, long"
    " trainings and loops ran for a while, and the rest of their time was computed."
)
_COVERS = ("Timeline", "Diagnosis", "Estimate", "Tuning", "Before you tune")


def headline(record: Review) -> str:
    subject = record.subject if record.script else wording.capitalized(record.subject)
    if record.has_fault:
        return f"{subject} has a fault. Fix that first: nothing was made faster."
    if not record.seconds_before:
        found = "The patch below makes it faster." if record.code else "Nothing makes it faster."
        return record.message or f"{subject} could not be timed as a whole. {found}"
    before = wording.duration(record.seconds_before)
    if record.script and record.script.left_out and not record.full_runs:
        subject = f"{subject}, as far as it was timed"
    elif record.is_upper_bound:
        subject = f"{subject}{script_parts.WITHOUT_A_STOP}"
    if record.seconds_after:
        times = f"{subject}: {before} → {wording.duration(record.seconds_after)}"
        return f"{times}, with the same results. {record.message}".strip()
    if record.message:
        return f"{subject} takes about {before}. {record.message}"
    return f"{subject} takes about {before}. No change was found that makes it faster."


def _causes(record: Review) -> list[str]:
    shown = [] if record.has_fault else record.findings[:_MOST_CAUSES]
    return [f"{number}. {each.message}" for number, each in enumerate(shown, start=1)]


def _scores(record: Review) -> list[tuple[str, str, str]]:
    """Return the last scores of the two full runs: those of validation, if there are any."""
    if not record.full_runs:
        return []
    before, after = record.full_runs
    names = [name for name in before.scores if name in after.scores and "learning_rate" not in name]
    held_out = [name for name in names if name.startswith("val_") or name.endswith("evaluate")]

    def shown(value: float | None) -> str:
        return "not finite" if value is None else f"{value:.4g}"

    return [
        (name, shown(before.scores[name]), shown(after.scores[name])) for name in held_out or names
    ]


def _confirmation(record: Review) -> str:
    before, after = record.full_runs
    pairs = [f"{name} {old} → {new}" for name, old, new in _scores(record)]
    ends = f", and end with {', '.join(pairs)}" if pairs else ""
    words = f"Confirmed: both versions ran at full length for the times above{ends}."
    if before.printed != after.printed:
        return f"{words} Their last printed lines differ: `{before.printed}` → `{after.printed}`"
    return f"{words} Their last printed lines are the same." if before.printed else words


def _screen(record: Review) -> list[str]:
    lines = _causes(record)
    if record.checked:
        first, *others = record.checked
        lines.append(" ".join([f"Checked: {first}", *map(wording.capitalized, others)]))
    if record.full_runs:
        lines.append(_confirmation(record))
    if record.not_tried:
        lines.append(f"Not tried: {' Also '.join(record.not_tried)}")
    return lines


def _without_check(code: str) -> str:
    """The screen says what was checked, so the patch need not."""
    return re.sub(r"(?m)^# Checked .*\n", "", code, count=1)


def section(record: Review) -> Section:
    tables: list[Table] = []
    # Full runs have times of their own, and one quantity gets one value on a page.
    is_estimated = not (record.full_runs or record.has_fault)
    for script, title in ((record.script, "as written"), (record.patched_script, "patched")):
        if script and is_estimated:
            tables.append(replace(script_parts.table(script), title=f"The script by line, {title}"))
    notes = [] if record.has_fault else [each.message for each in record.findings[_MOST_CAUSES:]]
    if record.script and is_estimated:
        notes += script_parts.notes(record.script)
    notes.append(f"The review took {record.seconds:.0f} s, with a budget of {record.budget:g} s.")
    return Section(
        "Review",
        headline(record),
        _PICTURE if is_estimated and record.script and record.patched_script else "",
        findings.as_shown(record.findings[:_MOST_CAUSES]) if record.has_fault else (),
        _without_check(record.code),
        tables,
        notes,
        _METHOD,
        screen=_screen(record),
        gain=float("inf") if record.has_fault else record.speedup or 1.0,
        covers=_COVERS,
    )


def as_json(record: Review) -> dict[str, Any]:
    """Return the first screen for a program. docs/reference.md lists the keys."""
    keys = ("kind", "severity", "file", "line", "saves")
    return {
        "status": record.status,
        "headline": text.plain(headline(record)),
        "has_fault": record.has_fault,
        "seconds_before": record.seconds_before,
        "seconds_after": record.seconds_after,
        "is_upper_bound": record.is_upper_bound,
        "findings": [
            {key: getattr(each, key) for key in keys}
            | {"message": text.plain(each.message), "change": str(each.change)}
            for each in record.findings
        ],
        "checked": list(map(text.plain, record.checked)),
        "not_tried": list(map(text.plain, record.not_tried)),
        "warnings": list(map(text.plain, record.warnings)),
        "full_runs": list(map(vars, record.full_runs)),
        "code": str(record.code),
    }


def figure(record: Review) -> Figure:
    drawn, axes = canvas.picture(1.5, "a")
    if record.script and record.patched_script:
        script_parts.draw_both(axes["a"], record.script, record.patched_script)
    else:
        canvas.empty_plot(axes["a"], "The script", "There is no patched version to set beside it.")
    return drawn


def frame(record: Review) -> pd.DataFrame:
    saves = pd.Series([each.saves for each in record.findings], dtype=float)
    return finding_frame(record.findings).assign(saves=saves)


def quiz(record: Review) -> list[QuizItem]:
    spans = {"under 1.5×": (0, 1.5), "1.5× to 3×": (1.5, 3.0), "over 3×": (3, float("inf"))}
    gain = record.speedup or 1.0
    is_known = record.seconds_before and not record.has_fault
    return [which_range("How much faster does it get?", spans, (gain, gain) if is_known else None)]


VIEW = answer_view(section, figure, frame, quiz)
