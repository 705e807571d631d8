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
_ROW, _ABOVE, _BELOW = 0.34, 0.34, 0.3  # inches


def colour_of(row: Row) -> str:
    return GREY if row.is_baseline else _COLOURS.get(row.final_verdict or "", SKY)


def figure(rows: list[Row], least_rows: int = 1) -> Figure:
    slots = max(len(rows), least_rows)
    height = _ABOVE + _BELOW + slots * _ROW
    drawn = Picture(figsize=(WIDTH, height), facecolor="white")
    bottom, span = _BELOW / height, slots * _ROW / height
    speed, memory = (
        drawn.add_axes((0.25, bottom, 0.43, span)),
        drawn.add_axes((0.72, bottom, 0.26, span)),
    )
    for axes, title in ((speed, "Throughput (examples/s)"), (memory, "Peak memory (MB)")):
        style(axes, title, grid="x", title_y=1.0)
        axes.set(ylim=(slots - 0.5, -0.5), yticks=[])

    throughputs, ranges = [row.throughput for row in rows], [row.throughput_range for row in rows]
    _bars(speed, rows, throughputs, list(map(colour_of, rows)), ranges)
    peaks = [peak / 1e6 if (peak := row.trial.peak) else None for row in rows]
    _bars(memory, rows, peaks, [GREY if row.is_baseline else GREEN for row in rows], [])

    for index, (row, label) in enumerate(zip(rows, short_labels(rows), strict=True)):
        lines = textwrap.wrap(label, 28, max_lines=2, placeholder="…")
        write(speed, -0.012 * speed.get_xlim()[1], index, "\n".join(lines), "right")
        end = min(
            max([row.throughput or 0, *(row.throughput_range or ())]), 0.8 * speed.get_xlim()[1]
        )
        write(
            speed,
            end + 0.012 * speed.get_xlim()[1],
            index,
            _annotation(row, end / speed.get_xlim()[1]),
            "left",
        )
        if peak_size := peaks[index]:
            write(
                memory, peak_size + 0.02 * memory.get_xlim()[1], index, f"{peak_size:,.0f}", "left"
            )
    return drawn


def _annotation(row: Row, start: float) -> str:
    """`start` is the share of the axis that lies before it."""
    if row.throughput is None:
        return "starting" if row.running else row.verdict
    speedup = row.trial.speedup
    value = wording.ratio(speedup, row.trial.interval)[0] if speedup and not row.is_baseline else ""
    unclear = (
        row.running
        or row.trial.status == "cancelled"
        or row.final_verdict in {"same", "inconclusive"}
    )
    tags = [row.verdict, *row.tags] if unclear else row.tags
    separators = ("\n" if start > 0.6 else " ", "\n", ", ")  # the memory's bars must stay clear
    return (value or wording.rate(row.throughput)) + "".join(
        map("".join, zip(separators, tags, strict=False))
    )


def _bars(
    axes: Axes,
    rows: list[Row],
    values: list[float | None],
    colours: list[str],
    ranges: list[Span | None],
) -> None:
    boxes = [
        [(0, y - 0.33), (v or 0, y - 0.33), (v or 0, y + 0.33), (0, y + 0.33)]
        for y, v in enumerate(values)
    ]
    pale = [
        (colour, 0.45 if row.trial.status != "ok" else 1.0)
        for colour, row in zip(colours, rows, strict=True)
    ]
    axes.add_collection(PolyCollection(boxes, facecolors=pale, zorder=2), autolim=False)
    hatched = [
        box for box, row in zip(boxes, rows, strict=True) if row.trial.provenance != "measured"
    ]
    if hatched:
        stripes = PolyCollection(
            hatched, facecolors="none", edgecolors="white", hatch="///", linewidths=0, zorder=3
        )
        axes.add_collection(stripes, autolim=False)

    # An early interval can be very wide; it must not squeeze the bars.
    reach = max([value for value in values if value] or [1.0])
    reach = min(max([reach, *(spread[1] for spread in ranges if spread)]), 1.3 * reach)
    whiskers: list[list[tuple[float, float]]] = []
    for y, spread in enumerate(ranges):
        if spread:
            low, high = spread[0], min(spread[1], reach)
            caps = [[(end, y - 0.14), (end, y + 0.14)] for end in spread if end <= reach]
            whiskers += [[(low, y), (high, y)], *caps]
    axes.add_collection(LineCollection(whiskers, colors=INK, linewidths=1, zorder=4), autolim=False)

    axes.set_xlim(0, reach * 1.32)
    if not any(values):
        axes.xaxis.set_major_formatter("")
