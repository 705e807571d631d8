"""A sweep as curves of throughput and memory, and the sentence that names their knee."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from workbench.config import Config
from workbench.questions.compare.curves import Curve, is_number
from workbench.results.trial import Trial
from workbench.views import canvas, wording
from workbench.views.sentence import FAILURES, capped

_COLOURS = (canvas.BLUE, canvas.ORANGE, canvas.GREEN, canvas.PINK, canvas.SKY, canvas.RED)
_MARKERS = "osD^v"
_MOST_TICKS = 8


def description(curves: list[Curve]) -> str:
    knob = wording.knob_within_words(curves[0].knob)
    return f"Curves of throughput and peak memory against {knob}. The table has the numbers."


def sentence(curves: list[Curve], baseline: Trial) -> str:
    """Describe the curve that gets highest, or return "" if it has fewer than two points."""
    curve = max(curves, key=lambda each: max(each.speedups.values(), default=0))
    knee = curve.knee
    if knee is None or len(curve.speedups) < 2:
        return ""
    last = max(curve.speedups)
    at_knee = wording.setting(curve.knob, knee)
    facts = _facts(curve.points[knee], baseline)
    if knee == last:
        words = [f"throughput still rises at {at_knee}, the most that ran: {facts}."]
    else:
        shape = "gains nothing clear beyond" if knee == min(curve.speedups) else "levels off at"
        at_end = wording.capitalized(wording.setting(curve.knob, last))
        end_facts = _facts(curve.points[last], baseline)
        words = [f"throughput {shape} {at_knee}: {facts}. {at_end} gives {end_facts}."]
    for value, trial in curve.points.items():
        if trial.status in FAILURES:
            name = wording.capitalized(wording.setting(curve.knob, value))
            words.append(f"{name} {FAILURES[trial.status]}.")
            break
    words += filter(None, map(capped, curve.points.values()))
    if any(trial.status == "cancelled" for trial in curve.points.values()):
        words.append("The sweep was stopped before its end.")
    if curve.rest != Config():
        words.insert(0, f"With {wording.setting_name(curve.rest)},")
    return wording.capitalized(" ".join(words))


def _facts(point: Trial, baseline: Trial) -> str:
    facts = "the speed as written"
    if point is not baseline:
        ratio, interval = wording.ratio(point.speedup or 1, point.interval)
        facts = f"{ratio} {facts} ({interval})"
    if point.peak:
        facts += f", at {wording.megabytes(point.peak)}"
    if point.provenance != "measured":
        facts += f" ({point.provenance})"
    return facts


def figure(curves: list[Curve], baseline: Trial) -> Figure:
    drawn, axes = canvas.picture(2.9, "ab")
    speed = axes["a"]
    memory = axes["b"]
    knob = curves[0].knob
    for place, curve in enumerate(curves):
        label = wording.setting_name(curve.rest) if len(curves) > 1 else ""
        _draw(speed, memory, curve, baseline, place, label)
    own = getattr(baseline.effective, knob)
    swept = {value for curve in curves for value in curve.points}
    values = sorted(filter(is_number, swept | {own}))
    for each, title, level in (
        (speed, "Throughput (examples/s)", baseline.throughput),
        (memory, "Peak memory (MB)", baseline.peak and baseline.peak / 1e6),
    ):
        name = wording.BASELINE if each is speed else None
        if level and is_number(own):
            each.plot(own, level, "o", color=canvas.GREY, markersize=8, zorder=1.9, label=name)
        elif level:
            each.axhline(level, color=canvas.GREY, linestyle="--", linewidth=1, label=name)
        if values[0] > 0:
            each.set_xscale("log")
        else:
            each.set_xscale("symlog", linthresh=1, linscale=0.3)
        canvas.style(each, title, wording.knob_within_words(knob))
        each.set_xticks(values[:: 1 + len(values) // (_MOST_TICKS + 1)])
        each.xaxis.set_minor_locator(NullLocator())
        each.yaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
        each.set_ylim(0, 1.08 * each.get_ylim()[1])
    # The failures go on the axis, and widen it.
    for curve in curves:
        for value, trial in curve.points.items():
            if trial.status in FAILURES:
                for each in (speed, memory):
                    each.plot(
                        value, 0, "x", color=canvas.RED, clip_on=False, label=FAILURES[trial.status]
                    )
    handles, labels = speed.get_legend_handles_labels()
    keys = dict(zip(labels, handles, strict=True))  # each label once
    if keys:
        legend = drawn.legend(
            keys.values(), keys, loc="outside lower center", ncols=5, fontsize=8.5, frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return drawn


def _draw(speed: Axes, memory: Axes, curve: Curve, baseline: Trial, place: int, name: str) -> None:
    """Draw one curve. As in the bars, a point is its speed-up times the baseline's throughput."""
    colour = _COLOURS[place % len(_COLOURS)]
    style: dict[str, Any] = {
        "color": colour,
        "marker": _MARKERS[place % len(_MARKERS)],
        "markersize": 4,
    }
    reference = baseline.throughput or 0
    rates = {value: reference * speedup for value, speedup in curve.speedups.items()}
    speed.plot(list(rates), list(rates.values()), **style, label=canvas.printable(name) or None)
    peaks = {}
    for value, rate in rates.items():
        trial = curve.points[value]
        interval = [reference * end for end in trial.interval or ()]
        if trial is baseline:
            interval = list(trial.throughput_interval or ())
        if interval:
            ends = [interval[0], min(interval[1], 1.5 * max(rates.values()))]
            speed.plot([value, value], ends, "_-", color=colour, linewidth=1)
        if trial.provenance != "measured":
            speed.plot(
                value, rate, "o", color=canvas.INK, markerfacecolor="white", label=trial.provenance
            )
        if trial.peak:
            peaks[value] = trial.peak / 1e6
    memory.plot(list(peaks), list(peaks.values()), **style)
    if curve.knee is not None and min(rates) < curve.knee < max(rates):
        label = "_" if place else "levels off"  # matplotlib leaves "_" out of the legend
        for each in (speed, memory):
            each.axvline(curve.knee, color=colour, linestyle=":", linewidth=1.2, label=label)
