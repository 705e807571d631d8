"""The lines to paste."""

import pandas as pd
from matplotlib.figure import Figure

from workbench.questions.code.record import Code
from workbench.views import canvas, wording
from workbench.views.section import Section
from workbench.views.view import answer_view


def section(record: Code) -> Section:
    sentence = record.message or f"For {wording.setting_name(record.config)}:"
    return Section("Code", sentence, code=record.text, is_only_code=True)


def figure(record: Code) -> Figure:
    lines = record.text.splitlines()
    drawn, axes = canvas.picture(0.5 + 0.2 * len(lines), "a")
    text = canvas.printable("\n".join(lines))
    axes["a"].set_axis_off()
    axes["a"].text(0, 1, text, va="top", family="monospace", size=8, parse_math=False)
    return drawn


def frame(record: Code) -> pd.DataFrame:
    return pd.DataFrame({"line": record.text.splitlines()})


VIEW = answer_view(section, figure, frame)
