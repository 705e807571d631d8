"""The plot of throughput and peak memory.

It uses few matplotlib artists, so that the panel redraws quickly.
"""

import textwrap

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure

from workbench.views import wording
from workbench.views.canvas import BLUE, GREEN, GREY, INK, RED, SKY, WIDTH, Picture, style, write
from workbench.views.quiz import Span
from workbench.views.rows import Row, short_labels

BARS = "Bars of throughput and peak memory for each setting. The table below has the same numbers."
_COLOURS = {"faster": BLUE, "slower": RED}
# Heights in inches: of a row, and of the margins above and below the rows.
_ROW = 0.34
_ABOVE = 0.34
_BELOW = 0.3


def colour_of(row: Row) -> str:
    return GREY if row.is_baseline else _COLOURS.get(row.final_verdict or "", SKY)


def figure(rows: list[Row], least_rows: int = 1) -> Figure:
    slots = max(len(rows), least_rows)
    height = _ABOVE + _BELOW + slots * _ROW
    drawn = Picture(figsize=(WIDTH, height), facecolor="white")
    bottom = _BELOW / height
    span = slots * _ROW / height
    speed = drawn.add_axes((0.25, bottom, 0.43, span))
    memory = drawn.add_axes((0.72, bottom, 0.26, span))
    for axes, title in ((speed, "Throughput (examples/s)"), (memory, "Peak memory (MB)")):
        style(axes, title, grid="x", title_y=1.0)
        axes.set(ylim=(slots - 0.5, -0.5), yticks=[])

    throughputs = [row.throughput or 0 for row in rows]
    ranges = [row.throughput_range for row in rows]
    speed_end = _bars(speed, rows, throughputs, list(map(colour_of, rows)), ranges)
    peaks = [(row.trial.peak or 0) / 1e6 for row in rows]
    memory_end = _bars(
        memory, rows, peaks, [GREY if row.is_baseline else GREEN for row in rows], []
    )

    gap = 0.012 * speed_end
    for y, (row, label, peak) in enumerate(zip(rows, short_labels(rows), peaks, strict=True)):
        write(speed, -gap, y, textwrap.fill(label, 28, max_lines=2, placeholder="…"), "right")
        bar_end = max([throughputs[y], *(row.throughput_range or ())])
        start = min(bar_end, 0.8 * speed_end)
        write(speed, start + gap, y, _annotation(row, start / speed_end), "left")
        if peak:
            write(memory, peak + 0.02 * memory_end, y, f"{peak:,.0f}", "left")
    return drawn


def _annotation(row: Row, start: float) -> str:
    """Return the words beside a bar. `start` is the share of the axis that lies before them."""
    if row.throughput is None:
        return "starting" if row.running else row.verdict
    trial = row.trial
    if trial.speedup and not row.is_baseline:
        words, _ = wording.ratio(trial.speedup, trial.interval)
    else:
        words = wording.rate(row.throughput)
    tags = row.tags
    if row.running or trial.status == "cancelled" or row.final_verdict in {"same", "inconclusive"}:
        tags = [row.verdict, *tags]
    separators = ("\n" if start > 0.6 else " ", "\n", ", ")  # the memory's bars must stay clear
    for separator, tag in zip(separators, tags, strict=False):
        words += separator + tag
    return words


def _bars(
    axes: Axes, rows: list[Row], values: list[float], colours: list[str], ranges: list[Span | None]
) -> float:
    """Draw a bar for each row, and return where the axis ends."""
    boxes = []
    faces = []
    hatched = []
    for y, (row, value, colour) in enumerate(zip(rows, values, colours, strict=True)):
        box = [(0, y - 0.33), (value, y - 0.33), (value, y + 0.33), (0, y + 0.33)]
        boxes.append(box)
        faces.append((colour, 1.0 if row.trial.status == "ok" else 0.45))
        if row.trial.provenance != "measured":
            hatched.append(box)
    axes.add_collection(PolyCollection(boxes, facecolors=faces, zorder=2), autolim=False)
    if hatched:
        stripes = PolyCollection(
            hatched, facecolors="none", edgecolors="white", hatch="///", linewidths=0, zorder=3
        )
        axes.add_collection(stripes, autolim=False)

    longest = max(values, default=0) or 1.0
    # An early interval can be very wide; it must not squeeze the bars.
    reach = min(max([longest, *(spread[1] for spread in ranges if spread)]), 1.3 * longest)
    whiskers: list[list[tuple[float, float]]] = []
    for y, spread in enumerate(ranges):
        if spread:
            low, high = spread
            whiskers.append([(low, y), (min(high, reach), y)])
            whiskers += [[(end, y - 0.14), (end, y + 0.14)] for end in spread if end <= reach]
    axes.add_collection(LineCollection(whiskers, colors=INK, linewidths=1, zorder=4), autolim=False)

    if not any(values):
        axes.xaxis.set_major_formatter("")
    _, axis_end = axes.set_xlim(0, reach * 1.32)
    return axis_end
