"""A sweep as curves of throughput and memory, and the sentence that names their knee."""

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
    """About the curve that gets highest. Empty if it has fewer than two points."""
    curve = max(curves, key=lambda each: max(each.speedups.values(), default=0))
    speedups, knee = curve.speedups, curve.knee
    if knee is None or len(speedups) < 2:
        return ""
    point, last = curve.points[knee], max(speedups)
    at, end = (wording.setting(curve.knob, value) for value in (knee, last))
    if knee == last:
        words = [f"throughput still rises at {at}, the most that ran: {_facts(point, baseline)}."]
    else:
        shape = "gains nothing clear beyond" if knee == min(speedups) else "levels off at"
        words = [f"throughput {shape} {at}: {_facts(point, baseline)}."]
        words.append(f"{wording.capitalized(end)} gives {_facts(curve.points[last], baseline)}.")
    failed = [
        (value, trial.status) for value, trial in curve.points.items() if trial.status in FAILURES
    ]
    words += [
        f"{wording.capitalized(wording.setting(curve.knob, x))} {FAILURES[how]}."
        for x, how in failed[:1]
    ]
    words += filter(None, map(capped, curve.points.values()))
    if any(trial.status == "cancelled" for trial in curve.points.values()):
        words.append("The sweep was stopped before its end.")
    context = f"With {wording.setting_name(curve.rest)}, " if curve.rest != Config() else ""
    return wording.capitalized(context + " ".join(words))


def _facts(point: Trial, baseline: Trial) -> str:
    speed = "the speed as written"
    if point is not baseline:
        speed = "{} the speed as written ({})".format(
            *wording.ratio(point.speedup or 1, point.interval)
        )
    caveat = f" ({point.provenance})" if point.provenance != "measured" else ""
    return speed + (f", at {wording.megabytes(point.peak)}" if point.peak else "") + caveat


def figure(curves: list[Curve], baseline: Trial) -> Figure:
    drawn, axes = canvas.picture(2.9, "ab")
    speed, memory, knob = axes["a"], axes["b"], curves[0].knob
    for place, curve in enumerate(curves):
        _draw(
            speed,
            memory,
            curve,
            baseline,
            place,
            wording.setting_name(curve.rest) if curves[1:] else "",
        )
    own = getattr(baseline.effective, knob)
    values = sorted(
        {value for curve in curves for value in curve.points} | ({own} if is_number(own) else set())
    )
    for each, title, level in (
        (speed, "Throughput (examples/s)", baseline.throughput),
        (memory, "Peak memory (MB)", baseline.peak and baseline.peak / 1e6),
    ):
        name = wording.BASELINE if each is speed else None
        if level and is_number(own):
            each.plot(own, level, "o", color=canvas.GREY, markersize=8, zorder=1.9, label=name)
        elif level:
            each.axhline(level, color=canvas.GREY, linestyle="--", linewidth=1, label=name)
        each.set_xscale("log") if values[0] > 0 else each.set_xscale(
            "symlog", linthresh=1, linscale=0.3
        )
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
    keys = dict(zip(*reversed(speed.get_legend_handles_labels()), strict=True))
    if keys:
        legend = drawn.legend(
            keys.values(), keys, loc="outside lower center", ncols=5, fontsize=8.5, frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return drawn


def _draw(speed: Axes, memory: Axes, curve: Curve, baseline: Trial, place: int, name: str) -> None:
    """Like the bars, a point is its speed-up times the baseline's throughput."""
    colour, marker = _COLOURS[place % len(_COLOURS)], _MARKERS[place % len(_MARKERS)]
    rate, points = (
        baseline.throughput or 0,
        {value: curve.points[value] for value in curve.speedups},
    )
    rates = [rate * speedup for speedup in curve.speedups.values()]
    speed.plot(
        list(points),
        rates,
        color=colour,
        marker=marker,
        markersize=4,
        label=canvas.printable(name) or None,
    )
    for (value, trial), middle in zip(points.items(), rates, strict=True):
        spread = (
            trial.throughput_interval
            if trial is baseline
            else [rate * end for end in trial.interval or ()]
        )
        if spread:
            speed.plot(
                [value] * 2,
                [spread[0], min(spread[1], 1.5 * max(rates))],
                "_-",
                color=colour,
                linewidth=1,
            )
        if trial.provenance != "measured":
            speed.plot(
                value,
                middle,
                "o",
                color=canvas.INK,
                markerfacecolor="white",
                label=trial.provenance,
            )
    peaks = {value: trial.peak / 1e6 for value, trial in points.items() if trial.peak}
    memory.plot(list(peaks), list(peaks.values()), color=colour, marker=marker, markersize=4)
    if len(points) > 1 and (knee := curve.knee) is not None and min(points) < knee < max(points):
        for each in (speed, memory):
            each.axvline(
                knee,
                color=colour,
                linestyle=":",
                linewidth=1.2,
                label="_" if place else "levels off",
            )
