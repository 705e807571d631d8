"""The script from its first line to its last, as a picture and a table."""

import pandas as pd
from matplotlib.figure import Figure

from workbench.questions.timeline.record import Timeline
from workbench.views import canvas, findings, script_parts
from workbench.views.frame import fields_of
from workbench.views.quiz import QuizItem
from workbench.views.section import Section
from workbench.views.view import answer_view

_PICTURE = "The script's lines along its running time, one bar each. The table has the numbers."
_COLUMNS = ["kind", "file", "line", "calls", "seconds", "scaled", "text"]


def section(record: Timeline) -> Section:
    script = record.script
    if not script:
        return Section("Timeline", record.message)
    return Section(
        "Timeline",
        f"{record.message} {script_parts.sentence(script)}".lstrip(),
        _PICTURE if len(script.parts) > 1 else "",
        findings.as_shown(record.findings),
        tables=[script_parts.table(script)],
        notes=script_parts.notes(script),
        method=script_parts.METHOD if len(script.parts) > 1 else "",
    )


def figure(record: Timeline) -> Figure:
    if not record.script:
        drawn, axes = canvas.picture(1.5, "a")
        canvas.empty_plot(axes["a"], "The script", "Not measured.")
        return drawn
    drawn, axes = canvas.picture(script_parts.height(record.script), "a")
    script_parts.draw(axes["a"], record.script)
    return drawn


def frame(record: Timeline) -> pd.DataFrame:
    return pd.DataFrame([fields_of(part, *_COLUMNS) for part in record.parts], columns=_COLUMNS)


def quiz(record: Timeline) -> list[QuizItem]:
    by_label = dict.fromkeys(script_parts.LABELS.values(), 0.0)
    for part in record.parts:
        by_label[script_parts.LABELS[part.kind]] += part.seconds
    right = [max(by_label, key=by_label.__getitem__)] if len(record.parts) > 1 else []
    return [QuizItem("What takes longest in the script?", list(by_label), right)]


VIEW = answer_view(section, figure, frame, quiz)
