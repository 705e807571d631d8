"""The loss curve of the training that runs now."""

import math
import time
from collections.abc import Sequence

from workbench.views import canvas, pages

_REDRAW_SECONDS = 2.0  # a drawing takes a tenth of a second of one core from the training
_MOST_POINTS = 2000
_WIDTH = 4.8  # inches; it must fit a narrow panel, since each new picture would undo a scroll
_COLOURS = {"training": canvas.BLUE, "validation": canvas.ORANGE}


class LiveLoss:
    def __init__(self) -> None:
        self.html = ""
        self._curves: dict[str, dict[float, float]] = {}
        self._drawn_at = -math.inf

    def add(self, losses: Sequence[tuple[str, float, float]]) -> None:
        for name, epochs, loss in losses:
            curve = self._curves.setdefault(name, {})
            curve[epochs] = loss if math.isfinite(loss) else math.nan
            if len(curve) > _MOST_POINTS:
                self._curves[name] = dict(sorted(curve.items())[::2])
        if losses and time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._draw()
            self._drawn_at = time.monotonic()

    def _draw(self) -> None:
        drawn, axes = canvas.picture(2.6, "a")
        drawn.set_figwidth(_WIDTH)
        plot = axes["a"]
        for name, curve in self._curves.items():
            epochs, losses = zip(*sorted(curve.items()), strict=True)
            marker = "." if len(curve) < 40 else ""
            plot.plot(epochs, losses, color=_COLOURS[name], marker=marker, label=name)
        canvas.style(plot, "Loss so far", "epochs")
        plot.set_xlim(left=0)
        canvas.legend(plot, "upper right")
        self.html = pages.render("plot", canvas.png(drawn), "The loss against the epochs so far.")
