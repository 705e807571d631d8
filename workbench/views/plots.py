"""Throughput and peak memory, side by side.

Drawn without pyplot, so that it works in any thread, and from few artists, so that the panel redraws quickly.
"""

import io
import textwrap
import threading

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from workbench.views import wording
from workbench.views.rows import Row, rows_of

# Okabe and Ito's colours, which stay apart for colour-blind readers. The baseline is always grey.
_COLOURS = {"baseline": "#8c8c8c", "faster": "#0072b2", "slower": "#d55e00"}
_UNDECIDED, _MEMORY, _INK, _GRID = "#56b4e9", "#009e73", "#222222", "#e3e3e3"
WIDTH, _ROW, _ABOVE, _BELOW = 9.0, 0.34, 0.34, 0.3  # inches
_drawing = threading.Lock()


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Shows in a notebook that has not imported pyplot."""
        return png(self, dpi=100)


def figure_of(record: object) -> Figure:
    return figure(rows_of(record))


def figure(rows: list[Row], least_rows: int = 1) -> Figure:
    slots = max(len(rows), least_rows)
    height = _ABOVE + _BELOW + slots * _ROW
    drawn = _Figure(figsize=(WIDTH, height), facecolor="white")
    bottom, span = _BELOW / height, slots * _ROW / height
    speed, memory = drawn.add_axes((0.25, bottom, 0.43, span)), drawn.add_axes((0.72, bottom, 0.26, span))

    colours = [_COLOURS.get("baseline" if row.is_baseline else row.verdict, _UNDECIDED) for row in rows]
    ranges = [row.throughput_range for row in rows]
    _bars(speed, "Throughput (examples/s)", [row.throughput for row in rows], ranges, colours, rows, slots)
    peaks = [peak / 1e6 if (peak := wording.peak(row.trial)) else None for row in rows]
    colours = [_COLOURS["baseline"] if row.is_baseline else _MEMORY for row in rows]
    _bars(memory, "Peak memory (MB)", peaks, [None] * len(rows), colours, rows, slots)

    for index, row in enumerate(rows):
        lines = textwrap.wrap(row.label, 36, max_lines=2, placeholder="…")
        _write(speed, -0.012 * speed.get_xlim()[1], index, "\n".join(lines), "right")
        end = min(max([row.throughput or 0, *(row.throughput_range or ())]), 0.8 * speed.get_xlim()[1])
        _write(speed, end + 0.012 * speed.get_xlim()[1], index, _annotation(row), "left")
        if peak_size := peaks[index]:
            _write(memory, peak_size + 0.02 * memory.get_xlim()[1], index, f"{peak_size:,.0f}", "left")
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
    axes.add_collection(LineCollection(whiskers, colors=_INK, linewidths=1, zorder=4), autolim=False)

    axes.set(xlim=(0, reach * 1.32), ylim=(slots - 0.5, -0.5), yticks=[], facecolor="white")
    axes.set_title(title, loc="left", fontsize=10, color=_INK, y=1.0)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.10g}" if any(values) else "")
    axes.tick_params(labelsize=8, colors="#555555", length=0)
    axes.grid(axis="x", color=_GRID, zorder=0)
    axes.spines[:].set_visible(False)


def _write(axes: Axes, x: float, y: float, words: str, side: str) -> None:
    words = "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in words)
    # parse_math is off, so that a `$` in a name stays a dollar sign.
    axes.text(x, y, words, ha=side, va="center", fontsize=8.5, color=_INK, linespacing=0.95, parse_math=False)


def png(drawn: Figure, dpi: int = 130) -> bytes:
    with _drawing:
        drawn.set_dpi(dpi)
        canvas = FigureCanvasAgg(drawn)
        canvas.draw()  # type: ignore[no-untyped-call]
        pixels = np.asarray(canvas.buffer_rgba())  # type: ignore[no-untyped-call]
    file = io.BytesIO()
    Image.fromarray(pixels).convert("RGB").save(file, "PNG", compress_level=1)
    return file.getvalue()
