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
_LETTER, _LINE = 0.66 * _FONT, 1.35 * _FONT
_MARKER = 5.0  # its radius
_DIRECTIONS = (90, 270, 0, 180, 45, 135, 315, 225, 68, 112, 22, 158)  # degrees, the best first
_GAPS = (0, 8, 16, 26, 38, 52, 70)


def number_points(axes: Axes, points: Sequence[tuple[float, float]]) -> None:
    """Call it last, since it needs the final size of the axes. Points that touch share a label."""
    figure: Any = axes.figure
    figure.get_layout_engine().execute(figure)
    scale = 72 / figure.dpi
    places, frame = axes.transData.transform(points) * scale, Bbox(axes.bbox.get_points() * scale)
    taken = [Bbox([place - _MARKER, place + _MARKER]) for place in places]
    for group in sorted(_groups(places), key=len):
        text, around = (
            _numbers([index + 1 for index in group]),
            Bbox.union([taken[index] for index in group]),
        )
        others = [box for index, box in enumerate(taken) if index not in group]
        candidates = list(_candidates(around, _LETTER * len(text)))
        box = min(
            candidates, key=lambda candidate: _collisions(candidate, places[group], frame, others)
        )
        nearest = group[_nearest(box, places[group])]
        taken.append(box)
        offset = box.get_points().mean(axis=0) - places[nearest]
        style: dict[str, Any] = {
            "ha": "center",
            "va": "center",
            "size": _FONT,
            "color": canvas.INK,
            "zorder": 5,
        }
        if not box.padded(2 * _MARKER).contains(*places[nearest]):
            style["arrowprops"] = {
                "arrowstyle": "-",
                "color": canvas.GREY,
                "linewidth": 0.6,
                "shrinkA": 0,
            }
        axes.annotate(
            text, points[nearest], offset, textcoords="offset points", **style
        ).set_in_layout(False)


def _groups(places: Any) -> list[list[int]]:
    groups: list[list[int]] = []
    for index, place in enumerate(places):
        near = [
            group
            for group in groups
            if any(math.dist(place, places[other]) < 2 * _MARKER for other in group)
        ]
        joined = sorted([index, *itertools.chain(*near)])
        groups = [*(group for group in groups if group not in near), joined]
    return groups


def _candidates(around: Bbox, width: float) -> Iterator[Bbox]:
    """Yield the places for a label, nearest first."""
    centre, half = around.get_points().mean(axis=0), np.array([width, _LINE]) / 2
    for gap, degrees in itertools.product(_GAPS, _DIRECTIONS):
        direction = np.array([math.cos(math.radians(degrees)), math.sin(math.radians(degrees))])
        middle = centre + direction / np.abs(direction).max() * (
            np.array(around.size) / 2 + half + gap + 0.1
        )
        yield Bbox([middle - half, middle + half])


def _nearest(box: Bbox, places: Any) -> int:
    return int(np.linalg.norm(places - box.get_points().mean(axis=0), axis=1).argmin())


def _collisions(box: Bbox, places: Any, frame: Bbox, others: list[Bbox]) -> float:
    """Count what a label for these places would cover. What its line would cross counts less."""
    line = Path([box.get_points().mean(axis=0), places[_nearest(box, places)]])
    crossed = sum(line.intersects_bbox(other, filled=False) for other in others)
    is_outside = not (frame.contains(*box.min) and frame.contains(*box.max))
    return is_outside + sum(map(box.overlaps, others)) + crossed / 10


def _numbers(rising: list[int]) -> str:
    """Such as 1, 2, 5–9."""
    runs = [
        [n for _, n in run]
        for _, run in itertools.groupby(enumerate(rising), lambda pair: pair[1] - pair[0])
    ]
    return ", ".join(
        f"{run[0]}–{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs
    )
