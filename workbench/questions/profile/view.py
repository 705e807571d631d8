"""Time for each layer and stage, and a timeline."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.questions.profile.record import Profile
from workbench.results.step_times import LayerTime
from workbench.views import canvas, wording
from workbench.views.quiz import QuizItem
from workbench.views.section import Section, Table
from workbench.views.view import answer_view

_CHARTED, _LISTED, _QUIZZED = 10, 40, 8  # layers at most
_LANES = {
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


def _time(seconds: float | None) -> str:
    return wording.milliseconds(seconds) if seconds else "–"


def _cells(layer: LayerTime, total: float) -> tuple[str, ...]:
    times = map(_time, (layer.forward, layer.backward, layer.seconds))
    return (
        f"{layer.name} ({layer.type})",
        layer.place,
        *times,
        f"{layer.seconds / total:.0%}" if layer.seconds else "–",
    )


def section(record: Profile) -> Section:
    total, tables, notes = record.model_seconds, [], []
    sentences = [record.message]
    if record.step_seconds and record.overhead is not None:
        sentences.append(f"A step takes {wording.milliseconds(record.step_seconds)}.")
        cost = (
            f"made a step {record.overhead:.0%} longer"
            if record.overhead >= 0.01
            else "cost less than the noise"
        )
        notes.append(
            f"The profiler saw {wording.counted(record.steps, 'step')}, and {cost}. A dash is time"
            " that it did not see."
        )
    if total:
        ranked = sorted(record.layers, key=lambda layer: -layer.seconds)
        shares = {f"the layer `{layer.name}`": layer.seconds for layer in ranked[:1]}
        shares |= {"the optimizer": record.optimizer or 0, "the loss": record.loss or 0}
        if (most := max(shares.items(), key=lambda share: share[1]))[1]:
            sentences.append(
                f"Of the model's operations, {most[0]} takes the most: {most[1] / total:.0%}."
            )
        if (record.unassigned or 0) > total / 4:
            sentences.append(f"{(record.unassigned or 0) / total:.0%} could not be assigned.")
        rows = [_cells(layer, total) for layer in ranked[:_LISTED]]
        rows += [
            (name, "", "", "", _time(s), f"{s / total:.0%}" if s else "–")
            for name, s in _others(record).items()
        ]
        tables.append(
            Table(
                "Layers",
                ("Layer", "Where", "Forward", "Backward", "For a step", "Share"),
                rows,
                folded=True,
            )
        )
        if len(ranked) > _LISTED:
            notes.append(f"The table has the {_LISTED} costliest layers; to_frame() has all.")
    if record.stages:
        stages = [
            (wording.stage(stage), stage.place, _time(stage.seconds)) for stage in record.stages
        ]
        tables.append(Table("Stages", ("Stage", "Where", "For a step"), stages, folded=True))
    if record.logdir:
        notes.append(f"The trace is in {record.logdir}.")
    sentence = " ".join(filter(None, sentences))
    return Section(
        "Profile", sentence, _PICTURE if total else "", tables=tables, notes=notes, method=_METHOD
    )


def figure(record: Profile) -> Figure:
    ranked = sorted(
        (layer for layer in record.layers if layer.seconds), key=lambda layer: -layer.seconds
    )
    rows = [
        (layer.name, layer.forward or 0, layer.backward or 0, 0.0) for layer in ranked[:_CHARTED]
    ]
    if rest := ranked[_CHARTED:]:
        forward, backward = (
            sum(layer.forward or 0 for layer in rest),
            sum(layer.backward or 0 for layer in rest),
        )
        rows.append((f"{len(rest)} more layers", forward, backward, 0))
    rows += [(name, 0, 0, seconds) for name, seconds in _others(record).items() if seconds]
    stages = sorted(
        (stage for stage in record.stages if stage.seconds), key=lambda s: -(s.seconds or 0)
    )[:_CHARTED]
    slots = max(len(rows), len(stages), 4)
    upper = 0.5 + 0.26 * slots
    drawn, axes = canvas.picture(upper + 1.8, "aab;ccc", height_ratios=[upper - 0.5, 1.2])
    if rows:
        kinds = ((canvas.SKY, "forward"), (canvas.BLUE, "backward"), (canvas.GREY, ""))
        layers = [
            ([float(row[at]) * 1000 for row in rows], *kind)
            for at, kind in enumerate(kinds, start=1)
        ]
        notes = [f"{sum(row[1:]) / record.model_seconds:.0%}" for row in rows]
        canvas.bars(
            axes["a"],
            "The model (ms for a step)",
            [row[0] for row in rows],
            layers,
            notes,
            slots=slots,
        )
    else:
        canvas.empty_plot(axes["a"], "The model", "Not measured.")
    if stages:
        values = [(stage.seconds or 0) * 1000 for stage in stages]
        names, notes = [stage.name for stage in stages], [wording.rate(value) for value in values]
        canvas.bars(
            axes["b"], "The input (ms)", names, [(values, canvas.ORANGE, "")], notes, slots=slots
        )
    else:
        canvas.empty_plot(axes["b"], "The input", "No stage was seen.")
    _timeline(axes["c"], record)
    return drawn


def _timeline(axes: Axes, record: Profile) -> None:
    lanes = [
        (name, spans) for name in _LANES for lane, spans in record.timeline.items() if lane == name
    ]
    if not lanes:
        canvas.empty_plot(axes, "Timeline", "Not measured.")
        return
    for row, (name, spans) in enumerate(lanes):
        milliseconds = [(start * 1000, length * 1000) for start, length in spans]
        axes.broken_barh(milliseconds, (row - 0.35, 0.7), color=_LANES[name], linewidth=0.3)
    steps = record.timeline.get("step", [])
    for edge in (*(start for start, _ in steps), *map(sum, steps[-1:])):
        axes.axvline(edge * 1000, color=canvas.INK, linewidth=0.8, linestyle=":")
    canvas.style(axes, f"Timeline of {wording.counted(len(steps), 'step')} (ms)", grid="x")
    axes.grid(False)
    axes.set_yticks(range(len(lanes)), [name for name, _ in lanes], fontsize=8.5, color=canvas.INK)
    axes.set_ylim(len(lanes) - 0.5, -0.5)


def frame(record: Profile) -> pd.DataFrame:
    rows: list[tuple[object, ...]] = []
    rows += [
        ("layer", x.name, x.type, x.forward, x.backward, x.seconds or None, x.file, x.line)
        for x in record.layers
    ]
    others = {
        name: seconds for name, seconds in _others(record).items() if record.layers or seconds
    }
    rows += [
        ("step", name, None, None, None, seconds, None, None) for name, seconds in others.items()
    ]
    rows += [
        ("stage", x.name, x.kind, None, None, x.seconds, x.file, x.line) for x in record.stages
    ]
    return pd.DataFrame(
        rows, columns=["part", "name", "type", "forward", "backward", "seconds", "file", "line"]
    )


def quiz(record: Profile) -> list[QuizItem]:
    costly = sorted(record.layers, key=lambda layer: -layer.seconds)[:_QUIZZED]
    if len(costly) < 2:
        return []
    # A profile has no intervals, and its shares move by about a tenth from run to run.
    right = [layer.name for layer in costly if layer.seconds > 0.9 * costly[0].seconds]
    return [
        QuizItem(
            "Which layer takes longest?",
            [layer.name for layer in record.layers if layer in costly],
            right,
        )
    ]


VIEW = answer_view(section, figure, frame, quiz)
