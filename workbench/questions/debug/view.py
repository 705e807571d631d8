"""What `debug` found, and how far it looked."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from workbench.questions.diagnose.record import Diagnosis, Learning, Watched
from workbench.views import canvas, findings, wording
from workbench.views.frame import finding_frame
from workbench.views.quiz import QuizItem
from workbench.views.section import Section
from workbench.views.view import answer_view

_CAUSES = (
    "the data",
    "the forward pass",
    "the gradient",
    "the learning rate",
    "the graph",
    "a leak",
)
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
    table = finding_frame(record.findings)
    for name in ("step", "row", "column"):
        table[name] = [getattr(finding, name) for finding in record.findings]
    return table


def section(record: Diagnosis) -> Section:
    found = [f"{findings.TITLES[finding.kind]} at `{finding.name}`" for finding in record.findings]
    sentence = f"Found {', '.join(found)}." if found else _nothing_found(record)
    is_drawable = record.watched and len(record.watched.loss) > 1
    return Section(
        "Debug",
        record.message or sentence,
        _PICTURE if is_drawable else "",
        findings.as_shown(record.findings),
        notes=list(_how_far_it_looked(record)),
        method=_METHOD,
    )


def _how_far_it_looked(record: Diagnosis) -> Iterator[str]:
    watched = record.watched
    if watched and watched.steps:
        steps = wording.counted(watched.steps, "step")
        examples = wording.counted(watched.examples, "example")
        epochs = wording.counted(watched.epochs, "whole epoch")
        note = f"It watched {steps} ({examples}, {epochs})."
        if not watched.epochs and all(each.severity != "error" for each in record.findings):
            note += " Raise the budget to see the rest of the data."
        yield note
    if trend := record.memory:
        leak = f"{trend.smallest / 1024:,.1f} KiB a step"
        if trend.grows:
            yield f"The smallest leak that this run could have seen is {leak}."
        else:
            yield f"Over {trend.samples[-1][0]:,} steps, a leak of {leak} would have shown."
    if learning := record.learning:
        if learning.examined and not record.findings:
            yield f"Examined: {', '.join(learning.examined)}."
        for reason in dict.fromkeys(learning.not_examined.values()):
            topics = [topic for topic, why in learning.not_examined.items() if why == reason]
            yield f"Not examined: {', '.join(topics)}, since {reason}."


def _nothing_found(record: Diagnosis) -> str:
    sentence = "Found no NaN, no error and no leak."
    if record.is_incomplete:
        unfinished = "; ".join(record.unfinished)
        sentence = f"Incomplete: it found no fault, but did not get to examine {unfinished}."
    learning = record.learning
    if learning is None or learning.constant is None:
        return sentence
    as_written = next(iter(learning.curves.values()), None)
    if not as_written:
        return sentence
    step, value = as_written[-1]
    score = f"its {learning.metric} is {value:.2g}, against {learning.constant:.2g} for a constant"
    return f"{sentence} After {step:,} steps {score}."


def figure(record: Diagnosis) -> Figure:
    watched = record.watched or Watched(steps=0, examples=0, epochs=0, loss=[], gradient_norm=[])
    if watched.gradients or (record.learning and record.learning.curves):
        drawn, axes = canvas.picture(4.9, "aabbcc;dddeee")
        _scores(axes["d"], record.learning)
        _gradients(axes["e"], watched.gradients)
    else:
        drawn, axes = canvas.picture(2.4, "abc")
    fault = next((finding.step for finding in record.findings if finding.step is not None), None)
    _line(axes["a"], "Loss", watched.loss, canvas.BLUE, fault)
    _line(axes["b"], "Gradient norm", watched.gradient_norm, canvas.ORANGE, fault)
    samples = record.memory.samples if record.memory else []
    megabytes = [(step, size / 1e6) for step, size in samples]
    _line(axes["c"], "Memory in use (MB)", megabytes, canvas.GREEN)
    return drawn


def _scores(axes: Axes, learning: Learning | None) -> None:
    if not (learning and learning.curves):
        canvas.empty_plot(axes, "Score on held-out data", "Not measured.")
        return
    colours = (canvas.GREY, canvas.BLUE)
    for (name, points), colour in zip(learning.curves.items(), colours, strict=False):
        steps = [step for step, _ in points]
        values = [value for _, value in points]
        axes.plot(steps, values, ".-", color=colour, label=canvas.printable(name))
    constant = learning.constant or 0
    axes.axhline(constant, color=canvas.INK, linestyle=":", linewidth=1, label="a constant")
    canvas.style(axes, f"{learning.metric.capitalize()} on held-out data", "step")
    if learning.metric == "accuracy":
        axes.set_ylim(0, 1.05)
    else:
        axes.set_ylim(0, min(axes.get_ylim()[1], 5 * (constant or 1)))
    canvas.legend(axes)


def _gradients(axes: Axes, sizes: dict[str, float]) -> None:
    title = "Gradient norm by layer, in the first steps"
    if not any(sizes.values()):
        canvas.empty_plot(axes, title, "No layer has a gradient." if sizes else "Not measured.")
        return
    names = list(sizes)
    if len(names) > _CHARTED:
        names = [names[round(row * (len(names) - 1) / (_CHARTED - 1))] for row in range(_CHARTED)]
    rows = range(len(names))
    floor = min(filter(None, sizes.values())) / 10  # it stands for 0 on the logarithmic axis
    values = [sizes[name] or floor for name in names]
    axes.plot(values, rows, "o-", color=canvas.ORANGE, linewidth=1, markersize=4)
    for row, name in enumerate(names):
        if not sizes[name]:
            canvas.write(axes, floor, row, "   0", "left")
    canvas.style(axes, title)
    axes.set(xscale="log", ylim=(len(names) - 0.5, -0.5), xlim=(floor / 2, 5 * max(sizes.values())))
    axes.xaxis.set_minor_locator(NullLocator())
    canvas.label_rows(axes, rows, names)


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
    choices = [*_CAUSES, "nothing"]
    right = findings.right_answers(record.findings[:1], choices)
    if not record.findings and record.status == "ok" and not record.is_incomplete:
        right.append("nothing")
    return [QuizItem("Where is the fault?", choices, right)]


VIEW = answer_view(section, figure, frame, quiz)
