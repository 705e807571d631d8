"""Number the points of a scatter plot so that no label covers another label, or a point."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.path import Path
from matplotlib.transforms import Bbox

from workbench.views import canvas

# All lengths are in points.
_FONT = 8
_LETTER_WIDTH = 0.66 * _FONT
_LINE_HEIGHT = 1.35 * _FONT
_MARKER = 5.0  # its radius
_DIRECTIONS = (90, 270, 0, 180, 45, 135, 315, 225, 68, 112, 22, 158)  # degrees, the best first
_GAPS = (0, 8, 16, 26, 38, 52, 70)
_LEADER_LINE = {"arrowstyle": "-", "color": canvas.GREY, "linewidth": 0.6, "shrinkA": 0}


def number_points(axes: Axes, points: Sequence[tuple[float, float]]) -> None:
    """Label the points, once the axes have their final size. Points that touch share a label."""
    figure: Any = axes.figure
    figure.get_layout_engine().execute(figure)
    scale = 72 / figure.dpi
    places = axes.transData.transform(points) * scale
    frame = Bbox(axes.bbox.get_points() * scale)
    taken = [Bbox([place - _MARKER, place + _MARKER]) for place in places]
    for group in sorted(_touching(places), key=len):
        text = _numbers([index + 1 for index in group])
        around = Bbox.union([taken[index] for index in group])
        others = [box for index, box in enumerate(taken) if index not in group]
        box = min(
            _candidates(around, _LETTER_WIDTH * len(text)),
            key=lambda candidate: _collisions(candidate, places[group], frame, others),
        )
        taken.append(box)
        nearest = group[_nearest(box, places[group])]
        is_close = box.padded(2 * _MARKER).contains(*places[nearest])
        axes.annotate(
            text,
            points[nearest],
            _centre(box) - places[nearest],
            textcoords="offset points",
            arrowprops=None if is_close else _LEADER_LINE,
            ha="center",
            va="center",
            size=_FONT,
            color=canvas.INK,
            zorder=5,
            in_layout=False,
        )


def _touching(places: Any) -> list[list[int]]:
    """Return the indices of the places, in groups whose markers touch."""
    groups: list[list[int]] = []
    for index, place in enumerate(places):
        joined = [index]
        for group in groups.copy():
            if any(math.dist(place, places[other]) < 2 * _MARKER for other in group):
                joined += group
                groups.remove(group)
        groups.append(sorted(joined))
    return groups


def _centre(box: Bbox) -> Any:
    return box.get_points().mean(axis=0)


def _candidates(around: Bbox, width: float) -> Iterator[Bbox]:
    """Yield the places for a label, nearest first."""
    half = np.array([width, _LINE_HEIGHT]) / 2
    for gap, angle in itertools.product(_GAPS, np.radians(_DIRECTIONS)):
        direction = np.array([math.cos(angle), math.sin(angle)])
        reach = np.array(around.size) / 2 + half + gap + 0.1
        middle = _centre(around) + direction / np.abs(direction).max() * reach
        yield Bbox([middle - half, middle + half])


def _nearest(box: Bbox, places: Any) -> int:
    return int(np.linalg.norm(places - _centre(box), axis=1).argmin())


def _collisions(box: Bbox, places: Any, frame: Bbox, others: list[Bbox]) -> float:
    """Count what a label for these places would cover. What its line would cross counts less."""
    line = Path([_centre(box), places[_nearest(box, places)]])
    crossed = sum(line.intersects_bbox(other, filled=False) for other in others)
    is_outside = not (frame.contains(*box.min) and frame.contains(*box.max))
    return is_outside + sum(map(box.overlaps, others)) + crossed / 10


def _numbers(rising: list[int]) -> str:
    """Return rising numbers as text, such as "1, 2, 5–9"."""
    runs = np.split(rising, np.flatnonzero(np.diff(rising) > 1) + 1)
    return ", ".join(
        f"{run[0]}–{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs
    )
