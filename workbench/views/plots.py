"""Throughput and peak memory, side by side. It has few artists, so that the panel redraws quickly."""

import textwrap

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from workbench.views import wording
from workbench.views.canvas import BLUE, GREEN, GREY, GRID, INK, RED, SKY, WIDTH, Picture, write
from workbench.views.rows import Row

_COLOURS = {"baseline": GREY, "faster": BLUE, "slower": RED}
_ROW, _ABOVE, _BELOW = 0.34, 0.34, 0.3  # inches


def colour_of(row: Row) -> str:
    return _COLOURS.get("baseline" if row.is_baseline else row.verdict, SKY)


def figure(rows: list[Row], least_rows: int = 1) -> Figure:
    slots = max(len(rows), least_rows)
    height = _ABOVE + _BELOW + slots * _ROW
    drawn = Picture(figsize=(WIDTH, height), facecolor="white")
    bottom, span = _BELOW / height, slots * _ROW / height
    speed, memory = drawn.add_axes((0.25, bottom, 0.43, span)), drawn.add_axes((0.72, bottom, 0.26, span))

    colours = list(map(colour_of, rows))
    ranges = [row.throughput_range for row in rows]
    _bars(speed, "Throughput (examples/s)", [row.throughput for row in rows], ranges, colours, rows, slots)
    peaks = [peak / 1e6 if (peak := row.trial.peak) else None for row in rows]
    colours = [_COLOURS["baseline"] if row.is_baseline else GREEN for row in rows]
    _bars(memory, "Peak memory (MB)", peaks, [None] * len(rows), colours, rows, slots)

    for index, row in enumerate(rows):
        lines = textwrap.wrap(row.label, 36, max_lines=2, placeholder="…")
        write(speed, -0.012 * speed.get_xlim()[1], index, "\n".join(lines), "right")
        end = min(max([row.throughput or 0, *(row.throughput_range or ())]), 0.8 * speed.get_xlim()[1])
        write(speed, end + 0.012 * speed.get_xlim()[1], index, _annotation(row), "left")
        if peak_size := peaks[index]:
            write(memory, peak_size + 0.02 * memory.get_xlim()[1], index, f"{peak_size:,.0f}", "left")
    return drawn


def _annotation(row: Row) -> str:
    if row.throughput is None:
        return "starting" if row.running else row.verdict
    speedup = row.trial.speedup
    value = wording.ratio(speedup, row.trial.interval)[0] if speedup and not row.is_baseline else ""
    state = [row.verdict] if row.verdict in {"measuring", "cancelled", "same", "inconclusive"} else []
    tags = [*state, *row.tags]
    return (value or wording.rate(row.throughput)) + "".join(
        f"{separator}{tag}" for separator, tag in zip((" ", "\n", ", "), tags, strict=False)
    )


def _bars(
    axes: Axes,
    title: str,
    values: list[float | None],
    ranges: list[tuple[float, float] | None],
    colours: list[str],
    rows: list[Row],
    slots: int,
) -> None:
    boxes = [[(0, y - 0.33), (v or 0, y - 0.33), (v or 0, y + 0.33), (0, y + 0.33)] for y, v in enumerate(values)]
    pale = [(colour, 0.45 if row.trial.status != "ok" else 1.0) for colour, row in zip(colours, rows, strict=True)]
    axes.add_collection(PolyCollection(boxes, facecolors=pale, zorder=2), autolim=False)
    hatched = [box for box, row in zip(boxes, rows, strict=True) if row.trial.provenance != "measured"]
    if hatched:
        stripes = PolyCollection(hatched, facecolors="none", edgecolors="white", hatch="///", linewidths=0, zorder=3)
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

    axes.set(xlim=(0, reach * 1.32), ylim=(slots - 0.5, -0.5), yticks=[], facecolor="white")
    axes.set_title(title, loc="left", fontsize=10, color=INK, y=1.0)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.10g}" if any(values) else "")
    axes.tick_params(labelsize=8, colors="#555555", length=0)
    axes.grid(axis="x", color=GRID, zorder=0)
    axes.spines[:].set_visible(False)
