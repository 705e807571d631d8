"""The devices as boxes, with what crosses between them, and the step's time in each setting."""

import collections
import dataclasses
import itertools
import textwrap
from collections.abc import Iterator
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

_MOST_TRANSFERS = 20  # in the table
_MOST_DEVICES = 5  # in the picture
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
    examined = record.baseline.config if record.baseline else Config()
    rows = trial_rows(record.baseline, record.trials, examined)
    for place, row in enumerate(rows):
        if row.trial.config == record.suggestion != record.config:
            rows[place] = dataclasses.replace(row, label="suggested split")
    return rows


def _sentences(record: Placement) -> Iterator[str]:
    if record.message:
        yield record.message
    if record.transfers:
        yield (
            f"The step runs on {wording.counted(len(record.devices), 'device')}, and"
            f" {wording.size(record.bytes_per_step)} cross in"
            f" {wording.counted(len(record.transfers), 'transfer')}."
        )
    elif record.devices:
        yield (
            f"The whole step runs on {record.devices[0].name}, and nothing crosses between devices."
        )
    for fallback in record.fallbacks:
        count = wording.counted(len(fallback.operations), "operation")
        yield f"Soft placement moved {count} from {fallback.asked} to {fallback.given}."


def _device_cells(device: DeviceLoad) -> tuple[str, ...]:
    return (
        device.name,
        f"{sum(device.operations.values()):,}",
        str(len(device.variables)),
        wording.size(sum(device.variables.values())),
    )


def _transfer_cells(sent: Transfer) -> tuple[str, ...]:
    size = "–" if sent.bytes is None else wording.size(sent.bytes)
    return (sent.tensor, sent.source, sent.target, sent.collective or "Send/Recv", size)


def _tables(record: Placement) -> Iterator[Table]:
    if record.devices:
        yield Table(
            "The devices",
            ("Device", "Operations", "Variables", "Their size"),
            list(map(_device_cells, record.devices)),
            [", ".join(device.layers) for device in record.devices],
        )
    yield from trial_table(_rows(record))
    if record.transfers:
        yield Table(
            "The largest transfers",
            ("Tensor", "From", "To", "By", "Size"),
            list(map(_transfer_cells, record.transfers[:_MOST_TRANSFERS])),
            folded=True,
        )


def section(record: Placement) -> Section:
    notes = []
    code = ""
    if unknown := sum(transfer.bytes is None for transfer in record.transfers):
        notes.append(
            f"The graph gives no size for {wording.counted(unknown, 'transfer')}, which the sum"
            " leaves out."
        )
    if record.suggestion:
        shares = ", ".join(
            f"{share:.0%} on {device}" for device, share in record.suggested_shares.items()
        )
        crossing = wording.size(record.suggested_bytes or 0)
        notes.append(
            f"The suggested split puts, of the layers' time, {shares}; {crossing} cross in a step."
        )
        code = f"suggested = wb.{record.suggestion!r}"
    sentence = " ".join(_sentences(record))
    picture = _PICTURE if record.devices else ""
    return Section("Placement", sentence, picture, (), code, list(_tables(record)), notes, _METHOD)


def figure(record: Placement) -> Figure:
    edges = collections.defaultdict(list)
    for transfer in record.transfers:
        edges[transfer.source, transfer.target].append(transfer.bytes or 0)
    loads = {device.name: device for device in record.devices}
    names = list(dict.fromkeys(itertools.chain(loads, *edges)))[:_MOST_DEVICES]
    drawn, axes = canvas.picture(4.6, "a;b", height_ratios=[3, 1.1])
    _boxes(axes["a"], names, loads)
    _arrows(axes["a"], names, edges)
    _step_times(axes["b"], _rows(record))
    return drawn


def _step_times(axes: Axes, rows: list[Row]) -> None:
    labels, times, colours, notes = [], [], [], []
    for row in rows:
        if row.throughput and row.trial.effective.batch_size:
            milliseconds = 1000 * row.trial.effective.batch_size / row.throughput
            labels.append(row.label)
            times.append(milliseconds)
            colours.append(plots.colour_of(row))
            notes.append(" ".join([wording.rate(milliseconds), *row.tags]))
    if labels:
        canvas.bars(axes, "A step (ms)", labels, [(times, colours, "")], notes, slots=3)
    else:
        canvas.empty_plot(axes, "A step", "Not measured.")


def _boxes(axes: Axes, names: list[str], loads: dict[str, DeviceLoad]) -> None:
    columns = max(2, len(names))
    canvas.style(axes, "Operations on each device, and what crosses in a step")
    axes.set_axis_off()
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(-1.15, 1.15))
    for place, name in enumerate(names):
        fill = "#eef5fa" if name in loads else "#f3f3f3"
        axes.add_patch(
            Rectangle((place - 0.42, -0.5), 0.84, 1, facecolor=fill, edgecolor=canvas.GREY)
        )
        canvas.write(axes, place, 0.37, name, "center").set(weight="bold", size=9)
        if name in loads:
            _, operations, _, size = _device_cells(loads[name])
            layers = ", ".join(loads[name].layers)
            layers = textwrap.fill(layers, 84 // columns, max_lines=3, placeholder="…")
            words = f"{operations} operations\n{size} of variables\n{layers}"
            canvas.write(axes, place, -0.1, words, "center").set_linespacing(1.3)


def _arrows(axes: Axes, names: list[str], edges: dict[tuple[str, str], list[int]]) -> None:
    """Draw arrows to the right above the boxes, and those to the left below them."""
    most = max(map(sum, edges.values()), default=0) or 1
    for (source, target), sizes in edges.items():
        if source not in names or target not in names:
            continue
        start = names.index(source)
        end = names.index(target)
        side = 1 if end > start else -1
        # An arrow that passes a box runs outside those between neighbours.
        height, inset = (0.95, 0) if abs(end - start) > 1 else (0.68, 0.15)
        level = side * height
        tail = start + side * inset
        head = end - side * inset
        style: dict[str, Any] = {"color": canvas.BLUE, "linewidth": 1 + 2.5 * sum(sizes) / most}
        axes.plot([tail, tail, head], [side * 0.5, level, level], **style)
        style.update(arrowstyle="-|>", mutation_scale=12, shrinkA=0, shrinkB=0)
        axes.add_patch(FancyArrowPatch((head, level), (head, side * 0.5), **style))
        label = f"{wording.size(sum(sizes))} in {wording.counted(len(sizes), 'transfer')}"
        canvas.write(axes, (start + end) / 2, level + side * 0.11, label, "center")


def _frame_rows(record: Placement) -> Iterator[tuple[object, ...]]:
    for device in record.devices:
        for name, count in device.operations.items():
            yield "operation", name, device.name, None, count, None
        for name, size in device.variables.items():
            yield "variable", name, device.name, None, 1, size
    for sent in record.transfers:
        kind = "collective" if sent.collective else "send"
        yield kind, sent.tensor, sent.source, sent.target, 1, sent.bytes
    for moved in record.fallbacks:
        for name in moved.operations:
            yield "fallback", name, moved.asked, moved.given, 1, None


def frame(record: Placement) -> pd.DataFrame:
    columns = ["kind", "name", "device", "to", "count", "bytes"]
    return pd.DataFrame(_frame_rows(record), columns=columns)


def quiz(record: Placement) -> list[QuizItem]:
    spans = {
        "under 10 kB": (0, 9_999),
        "10 kB to 1 MB": (10**4, 10**6),
        "over 1 MB": (10**6 + 1, inf),
    }
    sent = (record.bytes_per_step,) * 2 if record.devices else None
    return [which_range("How much crosses between devices in a step?", spans, sent)]


VIEW = answer_view(section, figure, frame, quiz)
