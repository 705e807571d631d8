"""The devices as boxes, with what crosses between them, and the step's time under each setting."""

import collections
import dataclasses
import textwrap
from math import inf
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, Rectangle

from workbench.config import Config
from workbench.questions.placement.record import DeviceLoad, Placement, Transfer
from workbench.views import canvas, plots, wording
from workbench.views.quiz import QuizItem, which_range
from workbench.views.rows import Row
from workbench.views.section import Section, Table, trial_rows, trial_table
from workbench.views.view import answer_view

_LISTED, _DRAWN = 20, 5  # the most transfers in the table, and the most devices in the picture
_HEADING: dict[str, Any] = {
    "ha": "center",
    "va": "center",
    "weight": "bold",
    "size": 9,
    "color": canvas.INK,
}
_ARROWHEAD: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 12, "shrinkA": 0, "shrinkB": 0}
_PICTURE = (
    "The devices as boxes, with arrows for what crosses, and bars of step times. The tables have"
    " the numbers."
)
_METHOD = (
    "One real step ran, and TensorFlow handed over the graphs into which it had cut that step."
    " Bytes come from the shapes of the tensors on their Send and collective operations. The"
    " suggestion balances the profiler's time for each layer, and among even cuts takes the one"
    " that the least crosses. One step runs its layers one after the other, so a split makes room"
    " in memory and seldom gains speed."
)


def _rows(record: Placement) -> list[Row]:
    rows = trial_rows(
        record.baseline, record.trials, record.baseline.config if record.baseline else Config()
    )
    suggested = {id(row) for row in rows if row.trial.config == record.suggestion != record.config}
    return [
        dataclasses.replace(row, label="suggested split") if id(row) in suggested else row
        for row in rows
    ]


def _cells(transfer: Transfer) -> tuple[str, ...]:
    size = "–" if transfer.bytes is None else wording.size(transfer.bytes)
    return (
        transfer.tensor,
        transfer.source,
        transfer.target,
        transfer.collective or "Send/Recv",
        size,
    )


def section(record: Placement) -> Section:
    words, notes, tables = [record.message], [], []
    if record.devices and not record.transfers:
        words.append(
            f"The whole step runs on {record.devices[0].name}, and nothing crosses between devices."
        )
    elif record.devices:
        sent = (
            f"{wording.size(record.bytes_per_step)} cross in"
            f" {wording.counted(len(record.transfers), 'transfer')}"
        )
        words.append(
            f"The step runs on {wording.counted(len(record.devices), 'device')}, and {sent}."
        )
    for fallback in record.fallbacks:
        count = wording.counted(len(fallback.operations), "operation")
        words.append(f"Soft placement moved {count} from {fallback.asked} to {fallback.given}.")
    if unknown := sum(transfer.bytes is None for transfer in record.transfers):
        notes.append(
            f"The graph gives no size for {wording.counted(unknown, 'transfer')}, which the sum"
            " leaves out."
        )
    if record.devices:
        rows = [
            (
                d.name,
                f"{sum(d.operations.values()):,}",
                str(len(d.variables)),
                wording.size(sum(d.variables.values())),
            )
            for d in record.devices
        ]
        layers = [", ".join(device.layers) for device in record.devices]
        tables.append(
            Table("The devices", ("Device", "Operations", "Variables", "Their size"), rows, layers)
        )
    tables += trial_table(_rows(record))
    if record.transfers:
        edges = list(map(_cells, record.transfers[:_LISTED]))
        tables.append(
            Table(
                "The largest transfers", ("Tensor", "From", "To", "By", "Size"), edges, folded=True
            )
        )
    code = ""
    if record.suggestion:
        shares = ", ".join(
            f"{share:.0%} on {device}" for device, share in record.suggested_shares.items()
        )
        crossing = wording.size(record.suggested_bytes or 0)
        notes.append(
            f"The suggested split puts, of the layers' time, {shares}; {crossing} cross in a step."
        )
        code = f"suggested = wb.{record.suggestion!r}"
    picture = _PICTURE if record.devices else ""
    return Section(
        "Placement", " ".join(filter(None, words)), picture, (), code, tables, notes, _METHOD
    )


def figure(record: Placement) -> Figure:
    edges: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
    for transfer in record.transfers:
        edges[transfer.source, transfer.target].append(transfer.bytes or 0)
    loads = {device.name: device for device in record.devices}
    names = list(dict.fromkeys([*loads, *(end for ends in edges for end in ends)]))[:_DRAWN]
    drawn, axes = canvas.picture(4.6, "a;b", height_ratios=[3, 1.1])
    _boxes(axes["a"], names, loads)
    _arrows(axes["a"], names, edges)
    rows = [row for row in _rows(record) if row.throughput and row.trial.effective.batch_size]
    steps = [1000 * (row.trial.effective.batch_size or 1) / (row.throughput or 1) for row in rows]
    if rows:
        notes = [
            " ".join([wording.rate(step), *row.tags]) for step, row in zip(steps, rows, strict=True)
        ]
        layers = [(steps, list(map(plots.colour_of, rows)), "")]
        canvas.bars(axes["b"], "A step (ms)", [row.label for row in rows], layers, notes, slots=3)
    else:
        canvas.empty_plot(axes["b"], "A step", "Not measured.")
    return drawn


def _boxes(axes: Axes, names: list[str], loads: dict[str, DeviceLoad]) -> None:
    axes.set_axis_off()
    axes.set(xlim=(-0.5, max(2, len(names)) - 0.5), ylim=(-1.15, 1.15))
    axes.set_title(
        "Operations on each device, and what crosses in a step",
        loc="left",
        fontsize=10,
        color=canvas.INK,
    )
    width = 84 // max(2, len(names))
    for place, name in enumerate(names):
        fill = "#eef5fa" if name in loads else "#f3f3f3"
        axes.add_patch(
            Rectangle((place - 0.42, -0.5), 0.84, 1, facecolor=fill, edgecolor=canvas.GREY)
        )
        axes.text(place, 0.37, canvas.printable(name), parse_math=False, **_HEADING)
        if load := loads.get(name):
            held = f"{wording.size(sum(load.variables.values()))} of variables"
            layers = textwrap.fill(", ".join(load.layers), width, max_lines=3, placeholder="…")
            words = f"{sum(load.operations.values()):,} operations\n{held}\n{layers}"
            canvas.write(axes, place, -0.1, words, "center").set_linespacing(1.3)


def _arrows(axes: Axes, names: list[str], edges: dict[tuple[str, str], list[int]]) -> None:
    most = max((sum(sizes) for sizes in edges.values()), default=0) or 1
    for (source, target), sizes in edges.items():
        if source in names and target in names:
            start, end = names.index(source), names.index(target)
            side, far = (1 if end > start else -1), abs(end - start) > 1
            level = side * (0.95 if far else 0.68)
            left, right = start + side * (0 if far else 0.15), end - side * (0 if far else 0.15)
            style: dict[str, Any] = {"color": canvas.BLUE, "linewidth": 1 + 2.5 * sum(sizes) / most}
            axes.plot([left, left, right], [side * 0.5, level, level], **style)
            axes.add_patch(
                FancyArrowPatch((right, level), (right, side * 0.5), **_ARROWHEAD, **style)
            )
            label = f"{wording.size(sum(sizes))} in {wording.counted(len(sizes), 'transfer')}"
            canvas.write(axes, (left + right) / 2, level + side * 0.11, label, "center")


def frame(record: Placement) -> pd.DataFrame:
    rows: list[tuple[str, str, str, str | None, int, int | None]] = []
    for device in record.devices:
        rows += [
            ("operation", name, device.name, None, count, None)
            for name, count in device.operations.items()
        ]
        rows += [
            ("variable", name, device.name, None, 1, size)
            for name, size in device.variables.items()
        ]
    for sent in record.transfers:
        rows.append(
            (
                "collective" if sent.collective else "send",
                sent.tensor,
                sent.source,
                sent.target,
                1,
                sent.bytes,
            )
        )
    for moved in record.fallbacks:
        rows += [("fallback", name, moved.asked, moved.given, 1, None) for name in moved.operations]
    return pd.DataFrame(rows, columns=["kind", "name", "device", "to", "count", "bytes"])


def quiz(record: Placement) -> list[QuizItem]:
    spans = {
        "under 10 kB": (0, 9_999),
        "10 kB to 1 MB": (10**4, 10**6),
        "over 1 MB": (10**6 + 1, inf),
    }
    sent = (record.bytes_per_step,) * 2 if record.devices else None
    return [which_range("How much crosses between devices in a step?", spans, sent)]


VIEW = answer_view(section, figure, frame, quiz)
