"""What every plot shares. Drawn without pyplot, so that it works in any thread."""

import textwrap
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from workbench.views import images, outputs

# Okabe and Ito's colours, which stay apart for colour-blind readers. The baseline is always grey.
GREY = "#8c8c8c"
BLUE = "#0072b2"
RED = "#d55e00"
SKY = "#56b4e9"
GREEN = "#009e73"
ORANGE = "#e69f00"
PINK = "#cc79a7"
INK = "#222222"
GRID = "#e3e3e3"
_MUTED = "#555555"
WIDTH = 8.0  # inches; pages stretch a plot to their width, so a narrower one has larger letters
_drawing = threading.Lock()


class Picture(Figure):
    def _repr_png_(self) -> bytes:
        """Let the figure show in a notebook that has not imported pyplot."""
        return png(self, dpi=120)

    def _ipython_display_(self) -> None:
        """Show it as a result's own plot is shown, which follows the theme."""
        outputs.show_plot(self._repr_png_(), repr(self))


def picture(height: float, mosaic: Any, **options: Any) -> tuple[Figure, dict[Any, Axes]]:
    drawn = Picture(figsize=(WIDTH, height), facecolor="white", layout="constrained")
    return drawn, drawn.subplot_mosaic(mosaic, **options)


def printable(words: str) -> str:
    return "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in words)


def write(axes: Axes, x: float, y: float, words: str, side: str) -> Text:
    # parse_math is off, so that a `$` in a name stays a dollar sign.
    return axes.text(
        x,
        y,
        printable(words),
        ha=side,
        va="center",
        fontsize=8.5,
        color=INK,
        linespacing=0.95,
        parse_math=False,
    )


def _tick_label(value: float, _: float) -> str:
    return f"{value:,.10g}"


def style(
    axes: Axes, title: str, x: str = "", grid: str = "both", title_y: float | None = None
) -> None:
    axes.set_facecolor("white")
    axes.set_title(title, loc="left", fontsize=10, color=INK, y=title_y, parse_math=False)
    axes.set_xlabel(x, fontsize=8.5, color=_MUTED)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(_tick_label)
    axes.tick_params(which="both", labelsize=8, colors=_MUTED, length=0)
    axes.grid(axis=grid, color=GRID)  # type: ignore[arg-type]
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)


def plain_log_ticks(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1,) if high / low > 100 else (1, 2, 5), numticks=12))
    axis.set_major_formatter(_tick_label)
    axis.set_minor_locator(NullLocator())


def legend(axes: Axes, where: str = "best") -> None:
    drawn = axes.legend(fontsize=8, frameon=False, loc=where, labelcolor=INK)  # type: ignore[call-overload]
    for text in drawn.get_texts():
        text.set_parse_math(False)


def empty_plot(axes: Axes, title: str, words: str) -> None:
    """Write `words` in the place of a plot that has no measurements."""
    axes.set_title(title, loc="left", fontsize=10, color=INK)
    axes.set_axis_off()
    write(axes, 0, 0.8, textwrap.fill(words, 45), "left")


def bars(
    axes: Axes,
    title: str,
    labels: Sequence[str],
    layers: Sequence[tuple[Sequence[float], str | Sequence[str], str]],
    notes: Sequence[str],
    ranges: Sequence[tuple[float, float] | None] = (),
    slots: int = 0,
) -> None:
    """Draw horizontal bars from zero, stacked from `layers` of values, colours and a name."""
    ends = np.zeros(len(labels))
    for values, colours, name in layers:
        axes.barh(range(len(labels)), values, 0.66, left=ends, color=colours, label=name or None)
        ends += values
    reach = max(ends, default=0) or 1.0
    for row, spread in enumerate(ranges):
        if spread:
            ends[row] = max(ends[row], min(spread[1], 1.3 * reach))
            # A range that was cut short has no cap on its right.
            caps = [True, ends[row] >= spread[1]]
            axes.plot(
                [spread[0], ends[row]],
                [row, row],
                "|-",
                color=INK,
                linewidth=1,
                markersize=5,
                markevery=caps,
            )
    reach = max(ends, default=0) or 1.0
    for row, note in enumerate(notes):
        write(axes, ends[row] + 0.02 * reach, row, note, "left")
    style(axes, title, grid="x")
    longest_note = max(map(len, notes), default=0)
    axes.set_xlim(0, reach * (1.1 + 0.032 * longest_note))
    axes.set_ylim(max(slots, len(labels)) - 0.5, -0.5)
    label_rows(axes, range(len(labels)), labels)
    if any(name for _, _, name in layers):
        legend(axes, "lower right")


def label_rows(axes: Axes, places: Sequence[float], labels: Sequence[str]) -> None:
    wrapped = [
        printable(textwrap.fill(label, 28, max_lines=2, placeholder="…")) for label in labels
    ]
    axes.set_yticks(places, wrapped, fontsize=8.5, color=INK, parse_math=False, linespacing=0.95)


def png(drawn: Figure, dpi: int = 150, stamp: str = "") -> bytes:
    """Render a figure.

    The text `stamp` is drawn beneath the plot, so that a copy of the picture keeps it.
    """
    pixels = [_pixels(drawn, dpi)]
    if stamp:
        lines = textwrap.wrap(printable(stamp), 125, max_lines=3, placeholder="…")
        strip = Figure(figsize=(drawn.get_figwidth(), 0.1 + 0.15 * len(lines)), facecolor="white")
        strip.text(
            0.01, 0.5, "\n".join(lines), va="center", fontsize=8, color=_MUTED, parse_math=False
        )
        pixels.append(_pixels(strip, dpi))
    return images.encoded(pixels)


def _pixels(drawn: Figure, dpi: int) -> Any:
    with _drawing:
        drawn.set_dpi(dpi)
        canvas = FigureCanvasAgg(drawn)
        canvas.draw()  # type: ignore[no-untyped-call]
        return np.asarray(canvas.buffer_rgba())  # type: ignore[no-untyped-call]
