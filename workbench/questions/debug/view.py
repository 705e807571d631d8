"""What `debug` found, and how far it looked."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from workbench.questions.debug.record import Diagnosis, Learning
from workbench.views import canvas, findings, wording
from workbench.views.frame import finding_frame
from workbench.views.quiz import QuizItem
from workbench.views.section import Section
from workbench.views.view import answer_view

_CAUSES = {
    "the data": {"nan_input", "label_range", "unscaled_input", "split_skew", "split_leak"},
    "the forward pass": {"nan_forward", "output_mismatch", "broadcast"},
    "the gradient": {"nan_gradient", "untrained_weights", "dead_units", "vanishing_gradient"},
    "the learning rate": {"diverging", "not_learning"},
    "the graph": {"graph_error", "shape_mismatch", "dtype_mismatch", "retracing"},
    "a leak": {"memory_leak", "predict_in_loop"},
}
_PICTURE = (
    "Lines of the loss, the gradient's norm, the memory and the score, and the size of the gradient"
    " by layer."
)
_CHARTED = 12  # layers
_METHOD = (
    "A copy of the model trained until its first fault; a step with a value that is not finite was"
    " then replayed from the weights before it. Without such a fault, its graph and its data were"
    " examined, and each suspicion was tested by training copies with and without the remedy. Then"
    " the memory of real training was watched for steady growth. A patch is shown only if it passed"
    " the last check."
)


def frame(record: Diagnosis) -> pd.DataFrame:
    where = {
        name: [getattr(finding, name) for finding in record.findings]
        for name in ("step", "row", "column")
    }
    return finding_frame(record.findings).assign(**where)


def section(record: Diagnosis) -> Section:
    notes = []
    if (watched := record.watched) and watched.steps:
        epochs = wording.counted(watched.epochs, "whole epoch")
        cut_short = not watched.epochs and not any(
            finding.severity == "error" for finding in record.findings
        )
        more = " Raise the budget to see the rest of the data." if cut_short else ""
        steps = wording.counted(watched.steps, "step")
        notes.append(
            f"It watched {steps} ({wording.counted(watched.examples, 'example')}, {epochs}).{more}"
        )
    if trend := record.memory:
        leak = f"{trend.smallest / 1024:,.1f} KiB a step"
        if trend.grows:
            notes.append(f"The smallest leak that this run could have seen is {leak}.")
        else:
            notes.append(f"Over {trend.samples[-1][0]:,} steps, a leak of {leak} would have shown.")
    if learning := record.learning:
        notes += (
            [f"Examined: {', '.join(learning.examined)}."]
            if learning.examined and not record.findings
            else []
        )
        for why in dict.fromkeys(learning.not_examined.values()):
            parts = ", ".join(
                part for part, reason in learning.not_examined.items() if reason == why
            )
            notes.append(f"Not examined: {parts}, since {why}.")
    found = [f"{findings.TITLES[finding.kind]} at `{finding.name}`" for finding in record.findings]
    sentence = record.message or (f"Found {', '.join(found)}." if found else _clean(record))
    drawable = watched and len(watched.loss) > 1
    picture = _PICTURE if drawable else ""
    return Section(
        "Debug", sentence, picture, findings.as_shown(record.findings), notes=notes, method=_METHOD
    )


def _clean(record: Diagnosis) -> str:
    sentence, learning = "Found no NaN, no error and no leak.", record.learning
    if record.is_incomplete:
        sentence = (
            "Incomplete: it found no fault, but did not get to examine"
            f" {'; '.join(record.unfinished)}."
        )
    if not (
        learning
        and learning.constant is not None
        and (curve := next(iter(learning.curves.values())))
    ):
        return sentence
    step, value = curve[-1]
    score = f"its {learning.metric} is {value:.2g}, against {learning.constant:.2g} for a constant"
    return f"{sentence} After {step:,} steps {score}."


def figure(record: Diagnosis) -> Figure:
    watched, trend = record.watched, record.memory
    has_more = bool((record.learning and record.learning.curves) or (watched and watched.gradients))
    drawn, axes = canvas.picture(4.9, "aabbcc;dddeee") if has_more else canvas.picture(2.4, "abc")
    if has_more:
        _scores(axes["d"], record.learning)
        _gradients(axes["e"], watched.gradients if watched else {})
    fault = next((finding.step for finding in record.findings if finding.step is not None), None)
    _line(axes["a"], "Loss", watched.loss if watched else [], canvas.BLUE, fault)
    _line(
        axes["b"], "Gradient norm", watched.gradient_norm if watched else [], canvas.ORANGE, fault
    )
    megabytes = [(step, size / 1e6) for step, size in trend.samples] if trend else []
    _line(axes["c"], "Memory in use (MB)", megabytes, canvas.GREEN)
    return drawn


def _scores(axes: Axes, learning: Learning | None) -> None:
    if not (learning and learning.curves):
        canvas.empty_plot(axes, "Score on held-out data", "Not measured.")
        return
    for (name, points), colour in zip(
        learning.curves.items(), (canvas.GREY, canvas.BLUE), strict=False
    ):
        axes.plot(
            [step for step, _ in points],
            [value for _, value in points],
            ".-",
            color=colour,
            label=canvas.printable(name),
        )
    axes.axhline(
        learning.constant or 0, color=canvas.INK, linestyle=":", linewidth=1, label="a constant"
    )
    canvas.style(axes, f"{learning.metric.capitalize()} on held-out data", "step")
    axes.set_ylim(
        0,
        (
            1.05
            if learning.metric == "accuracy"
            else min(axes.get_ylim()[1], 5 * (learning.constant or 1))
        ),
    )
    canvas.legend(axes)


def _gradients(axes: Axes, sizes: dict[str, float]) -> None:
    title = "Gradient norm by layer, in the first steps"
    if not any(sizes.values()):
        canvas.empty_plot(axes, title, "No layer has a gradient." if sizes else "Not measured.")
        return
    every = list(sizes)
    names = (
        [every[round(at * (len(every) - 1) / (_CHARTED - 1))] for at in range(_CHARTED)]
        if every[_CHARTED:]
        else every
    )
    floor = min(size for size in sizes.values() if size) / 10
    axes.plot(
        [sizes[name] or floor for name in names],
        range(len(names)),
        "o-",
        color=canvas.ORANGE,
        linewidth=1,
        markersize=4,
    )
    for row in (row for row, name in enumerate(names) if not sizes[name]):
        canvas.write(axes, floor, row, "   0", "left")
    canvas.style(axes, title)
    axes.set(xscale="log", ylim=(len(names) - 0.5, -0.5), xlim=(floor / 2, 5 * max(sizes.values())))
    axes.xaxis.set_minor_locator(NullLocator())
    canvas.label_rows(axes, range(len(names)), names)


def _line(
    axes: Axes, title: str, points: list[tuple[int, float]], colour: str, fault: int | None = None
) -> None:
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
    if first == "not_learning" and not record.findings[0].fix:  # no other rate helped
        right = ["the data"] if record.findings[0].name == "shuffle" else []
    if first is None and record.status == "ok" and not record.is_incomplete:
        right.append("nothing")
    return [QuizItem("Where is the fault?", [*_CAUSES, "nothing"], right)]


VIEW = answer_view(section, figure, frame, quiz)
