"""What `debug` found, and how far it looked."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.questions.debug.record import Diagnosis
from workbench.views import canvas, wording
from workbench.views.frame import finding_frame
from workbench.views.quiz import QuizItem
from workbench.views.section import Section
from workbench.views.view import answer_view

_CAUSES = {
    "the data": {"nan_input", "label_range"},
    "the forward pass": {"nan_forward"},
    "the gradient": {"nan_gradient"},
    "the learning rate": {"diverging"},
    "the graph": {"graph_error", "shape_mismatch", "dtype_mismatch", "retracing"},
    "a leak": {"memory_leak", "predict_in_loop"},
}
_METHOD = (
    "A copy of the model trained until its first fault; a step with a value that is not finite was then replayed from "
    "the weights before it. Without a fault, the memory of real training was watched for steady growth."
)


def frame(record: Diagnosis) -> pd.DataFrame:
    where = {name: [getattr(finding, name) for finding in record.findings] for name in ("step", "row", "column")}
    return finding_frame(record.findings).assign(**where)


def section(record: Diagnosis) -> Section:
    notes = []
    if (watched := record.watched) and watched.steps:
        epochs = wording.counted(watched.epochs, "whole epoch")
        cut_short = not watched.epochs and not any(finding.severity == "error" for finding in record.findings)
        more = " Raise `budget` to see the rest of the data." if cut_short else ""
        steps = wording.counted(watched.steps, "step")
        notes.append(f"It watched {steps} ({watched.examples:,} examples, {epochs}).{more}")
    if trend := record.memory:
        leak = f"{trend.smallest / 1024:,.1f} KiB a step"
        if trend.grows:
            notes.append(f"The smallest leak that this run could have seen is {leak}.")
        else:
            notes.append(f"Over {trend.samples[-1][0]:,} steps, a leak of {leak} would have shown.")
    found = [f"{finding.kind} at `{finding.name}`" for finding in record.findings]
    sentence = record.message or (f"Found {', '.join(found)}." if found else "Found no NaN, no error and no leak.")
    drawable = watched and len(watched.loss) > 1
    picture = "Lines of the loss, the gradient's norm and the memory, step by step." if drawable else ""
    return Section("Debug", sentence, picture, record.findings, notes=notes, method=_METHOD)


def figure(record: Diagnosis) -> Figure:
    drawn, axes = canvas.picture(2.4, "abc")
    watched, trend = record.watched, record.memory
    fault = next((finding.step for finding in record.findings if finding.step is not None), None)
    _line(axes["a"], "Loss", watched.loss if watched else [], canvas.BLUE, fault)
    _line(axes["b"], "Gradient norm", watched.gradient_norm if watched else [], canvas.ORANGE, fault)
    megabytes = [(step, size / 1e6) for step, size in trend.samples] if trend else []
    _line(axes["c"], "Memory in use (MB)", megabytes, canvas.GREEN)
    return drawn


def _line(axes: Axes, title: str, points: list[tuple[int, float]], colour: str, fault: int | None = None) -> None:
    if not points:
        canvas.empty_plot(axes, title, "Not measured.")
        return
    steps, values = zip(*points, strict=True)
    axes.plot(steps, values, color=colour, linewidth=1.2, marker="." if len(points) < 30 else "")
    canvas.style(axes, title, "step")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    if min(values) > 0 and max(values) > 100 * min(values):
        axes.set_yscale("log")
    elif min(values) >= 0:
        axes.set_ylim(0, max(values) * 1.1 or 1)
    if fault is not None:
        axes.axvline(fault, color=canvas.RED, linestyle="--", linewidth=1, label="first fault")
        canvas.legend(axes)


def quiz(record: Diagnosis) -> list[QuizItem]:
    first = record.findings[0].kind if record.findings else None
    right = [cause for cause, kinds in _CAUSES.items() if first in kinds]
    if first is None and record.status == "ok":
        right.append("nothing")
    return [QuizItem("Where is the fault?", [*_CAUSES, "nothing"], right)]


VIEW = answer_view(section, figure, frame, quiz)
