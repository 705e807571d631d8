"""Time for each layer and stage, and a timeline."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.questions.profile.record import Lane, Profile
from workbench.results.step_times import LayerTime
from workbench.views import canvas, wording
from workbench.views.quiz import QuizItem
from workbench.views.section import Section, Table
from workbench.views.view import answer_view

# The most layers in the plot, the table and the quiz.
_CHARTED = 10
_LISTED = 40
_QUIZZED = 8
_LANES: dict[Lane, str] = {
    "input": canvas.ORANGE,
    "forward": canvas.SKY,
    "backward": canvas.BLUE,
    "optimizer": canvas.GREEN,
    "other": canvas.GREY,
}
_PICTURE = (
    "Bars of the time of each layer and stage, and a timeline of a few steps. The tables have the"
    " numbers."
)
_METHOD = (
    "TensorFlow's profiler traced a few steps after warm-up, in a burst of its own. Times are those"
    " of operations, summed over threads, so together they can exceed the step."
)


def _others(record: Profile) -> dict[str, float | None]:
    return {
        "loss and metrics": record.loss,
        "optimizer": record.optimizer,
        "not assigned": record.unassigned,
    }


def _costliest_first(record: Profile) -> list[LayerTime]:
    return sorted(record.layers, key=lambda layer: -layer.seconds)


def _time(seconds: float | None) -> str:
    return wording.milliseconds(seconds) if seconds else "–"


def _share(record: Profile, seconds: float | None) -> str:
    return f"{seconds / record.model_seconds:.0%}" if seconds else "–"


def _layer_table(record: Profile) -> Table:
    rows = [
        (
            f"{layer.name} ({layer.type})",
            layer.place,
            *map(_time, (layer.forward, layer.backward, layer.seconds)),
            _share(record, layer.seconds),
        )
        for layer in _costliest_first(record)[:_LISTED]
    ]
    for name, seconds in _others(record).items():
        rows.append((name, "", "", "", _time(seconds), _share(record, seconds)))
    columns = ("Layer", "Where", "Forward", "Backward", "For a step", "Share")
    return Table("Layers", columns, rows, folded=True)


def _on_shares(record: Profile) -> Iterator[str]:
    parts = [(f"the layer `{layer.name}`", layer.seconds) for layer in record.layers]
    parts += [("the optimizer", record.optimizer or 0), ("the loss", record.loss or 0)]
    name, seconds = max(parts, key=lambda part: part[1])
    if seconds:
        yield f"Of the model's operations, {name} takes the most: {_share(record, seconds)}."
    if (record.unassigned or 0) > record.model_seconds / 4:
        yield f"{_share(record, record.unassigned)} could not be assigned."


def section(record: Profile) -> Section:
    sentences = [record.message]
    tables = []
    notes = []
    if record.step_seconds and record.overhead is not None:
        sentences.append(f"A step takes {_time(record.step_seconds)}.")
        cost = "cost less than the noise"
        if record.overhead >= 0.01:
            cost = f"made a step {record.overhead:.0%} longer"
        notes.append(
            f"The profiler saw {wording.counted(record.steps, 'step')}, and {cost}. A dash is time"
            " that it did not see."
        )
    if record.model_seconds:
        sentences += _on_shares(record)
        tables.append(_layer_table(record))
        if len(record.layers) > _LISTED:
            notes.append(f"The table has the {_LISTED} costliest layers; to_frame() has all.")
    if record.stages:
        rows = [
            (wording.stage(stage), stage.place, _time(stage.seconds)) for stage in record.stages
        ]
        tables.append(Table("Stages", ("Stage", "Where", "For a step"), rows, folded=True))
    if record.logdir:
        notes.append(f"The trace is in {record.logdir}.")
    sentence = " ".join(filter(None, sentences))
    picture = _PICTURE if record.model_seconds else ""
    return Section("Profile", sentence, picture, tables=tables, notes=notes, method=_METHOD)


def _model_bars(record: Profile) -> list[tuple[str, float, float, float]]:
    """Return each bar's label, and its seconds forward, backward and in neither pass."""
    bars = [
        (layer.name, layer.forward or 0, layer.backward or 0, 0.0)
        for layer in _costliest_first(record)
        if layer.seconds
    ]
    if rest := bars[_CHARTED:]:
        _, forward, backward, _ = zip(*rest, strict=True)
        bars[_CHARTED:] = [(f"{len(rest)} more layers", sum(forward), sum(backward), 0)]
    return bars + [(name, 0, 0, seconds) for name, seconds in _others(record).items() if seconds]


def figure(record: Profile) -> Figure:
    bars = _model_bars(record)
    timed = [(stage.name, stage.seconds * 1000) for stage in record.stages if stage.seconds]
    stages = sorted(timed, key=lambda stage: -stage[1])[:_CHARTED]
    slots = max(len(bars), len(stages), 4)
    height = 0.26 * slots
    drawn, axes = canvas.picture(height + 2.3, "aab;ccc", height_ratios=[height, 1.2])
    if bars:
        labels, *seconds = zip(*bars, strict=True)
        colours = (canvas.SKY, canvas.BLUE, canvas.GREY)
        milliseconds = np.array(seconds) * 1000
        layers = list(zip(milliseconds, colours, ("forward", "backward", ""), strict=True))
        notes = [_share(record, sum(bar[1:])) for bar in bars]
        canvas.bars(axes["a"], "The model (ms for a step)", labels, layers, notes, slots=slots)
    else:
        canvas.empty_plot(axes["a"], "The model", "Not measured.")
    if stages:
        labels, values = zip(*stages, strict=True)
        notes = list(map(wording.rate, values))
        layers = [(values, canvas.ORANGE, "")]
        canvas.bars(axes["b"], "The input (ms)", labels, layers, notes, slots=slots)
    else:
        canvas.empty_plot(axes["b"], "The input", "No stage was seen.")
    _draw_timeline(axes["c"], record)
    return drawn


def _draw_timeline(axes: Axes, record: Profile) -> None:
    lanes = [lane for lane in _LANES if lane in record.timeline]
    if not lanes:
        canvas.empty_plot(axes, "Timeline", "Not measured.")
        return
    for row, lane in enumerate(lanes):
        spans = [(start * 1000, length * 1000) for start, length in record.timeline[lane]]
        axes.broken_barh(spans, (row - 0.35, 0.7), color=_LANES[lane], linewidth=0.3)
    steps = record.timeline.get("step", [])
    starts = [start for start, _ in steps]
    last_end = map(sum, steps[-1:])
    for edge in (*starts, *last_end):
        axes.axvline(edge * 1000, color=canvas.INK, linewidth=0.8, linestyle=":")
    canvas.style(axes, f"Timeline of {wording.counted(len(steps), 'step')} (ms)", grid="x")
    axes.grid(False)
    axes.set_yticks(range(len(lanes)), lanes, fontsize=8.5, color=canvas.INK)
    axes.set_ylim(len(lanes) - 0.5, -0.5)


def frame(record: Profile) -> pd.DataFrame:
    rows: list[tuple[object, ...]] = []
    for layer in record.layers:
        times = (layer.forward, layer.backward, layer.seconds or None)
        rows.append(("layer", layer.name, layer.type, *times, layer.file, layer.line))
    for name, seconds in _others(record).items():
        if record.layers or seconds:
            rows.append(("step", name, None, None, None, seconds, None, None))
    for stage in record.stages:
        times = (None, None, stage.seconds)
        rows.append(("stage", stage.name, stage.kind, *times, stage.file, stage.line))
    columns = ["part", "name", "type", "forward", "backward", "seconds", "file", "line"]
    return pd.DataFrame(rows, columns=columns)


def quiz(record: Profile) -> list[QuizItem]:
    costly = _costliest_first(record)[:_QUIZZED]
    if len(costly) < 2:
        return []
    choices = [layer.name for layer in record.layers if layer in costly]
    # A profile has no intervals, and its shares move by about a tenth from run to run.
    right = [layer.name for layer in costly if layer.seconds > 0.9 * costly[0].seconds]
    return [QuizItem("Which layer takes longest?", choices, right)]


VIEW = answer_view(section, figure, frame, quiz)
