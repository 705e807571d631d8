"""Throughput against replicas, a step's parts and bytes, and the projection to large clusters."""

import contextlib
from statistics import median

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from workbench.config.schemes import NAMES, Name, Scheme
from workbench.questions.scale.record import ScalePoint, Scaling
from workbench.results.base import saved_fields
from workbench.results.trial import verdict_on
from workbench.views import canvas, wording
from workbench.views.quiz import QuizItem, which_is_best
from workbench.views.section import Section, Table
from workbench.views.view import answer_view

_STYLES = {
    "all_reduce": ("all-reduce", canvas.BLUE, "o"),
    "sync_server": ("synchronous server", canvas.ORANGE, "s"),
    "async_server": ("asynchronous server", canvas.RED, "^"),
    "presummed": ("pre-summed", canvas.SKY, "D"),
    "coded": ("coded", canvas.GREEN, "P"),
    "tolerant": ("straggler-tolerant", canvas.PINK, "X"),
}
# The numbers of workers, and the Mbit/s of links, for which there are predictions.
_SIZES = (4, 16, 64, 256, 1024)
_LINKS = (100, 1_000, 10_000, 100_000)
_COLUMNS = (
    "Replicas and scheme",
    "Examples/s",
    "Speed-up (95%)",
    "Efficiency",
    "Compute",
    "Communication",
    "Bytes",
)
_PICTURE = (
    "Throughput against replicas, compute and communication in a step, bytes in a step, and the"
    " predicted throughput of up to 1,024 workers. The tables have the numbers."
)
_METHOD = (
    "Every scheme trained with real gradients in the same processes, in turns with a single"
    " replica. Each replica took a whole batch from memory in each step. Communication is the part"
    " of a step that is not compute, waiting included. An emulated link delays each packet by its"
    " size, one packet at a time. Predictions use only the single replica's times and the"
    " gradient's size; for the measured points, also the shared cores and the cost of loopback."
)


def _name(point: ScalePoint) -> str:
    if point.replicas == 1:
        return "one replica"
    label = _STYLES[point.scheme][0]
    if point.scheme in {"presummed", "coded", "tolerant"}:
        return f"{label}, r = {point.redundancy}"
    return label


def _shared_medium(record: Scaling) -> str:
    return "multicast" if record.multicast else "unicast"


def _link(record: Scaling) -> str:
    if record.link_mbps:
        return f"emulated {record.link_mbps:g} Mbit/s {_shared_medium(record)} link"
    return "loopback"


def _largest(record: Scaling) -> list[ScalePoint]:
    """Return the points of the largest cluster that was measured. They are in order of size."""
    measured = [point for point in record.points if point.throughput]
    return [point for point in measured if point.replicas == measured[-1].replicas]


def _schemes(record: Scaling) -> list[Name]:
    """Return the schemes that were tried, or all of them after a run of one replica."""
    tried = {point.scheme for point in record.points if point.replicas > 1}
    return [name for name in NAMES if name in tried or not tried]


def _conclusion(record: Scaling, best: ScalePoint) -> str:
    if best.replicas == 1:
        return f"One replica trains {wording.rate(best.throughput or 1)} examples/s."
    ratio, interval = wording.ratio(best.speedup or 1, best.interval)
    network = f"an {_link(record)}" if record.link_mbps else _link(record)
    if record.straggler:
        network += f", one of them {wording.milliseconds(record.straggler)} late"
    conclusion = (
        f"With {best.replicas} replicas over {network}, {_name(best)} measured fastest:"
        f" {ratio} one replica ({interval}), an efficiency of {best.efficiency:.0%}."
    )
    if verdict_on(best.interval) != "faster":
        conclusion += " No scheme was shown to beat one replica."
    return conclusion


def section(record: Scaling) -> Section:
    if not record.costs:
        return Section("Scaling", record.message, method=_METHOD)
    best = max(_largest(record), key=lambda point: point.speedup or 0)
    sentence = f"{record.message} {_conclusion(record, best)}".strip()
    notes = [
        "All replicas are processes on this machine, each with"
        f" {wording.counted(record.threads, 'thread')} and a batch of {record.costs.batch_size:,}."
        f" The gradient takes {wording.size(record.costs.gradient_bytes)}."
    ]
    remarks = [point.message or wording.staleness(point.staleness) for point in record.points]
    tables = [
        Table("Each scheme, as measured", _COLUMNS, list(map(_cells, record.points)), remarks),
        *_prediction_check(record, notes),
        _prediction_table(record, "switched", "a switch"),
        _prediction_table(record, "multicast", "one shared multicast link"),
    ]
    return Section("Scaling", sentence, _PICTURE, tables=tables, notes=notes, method=_METHOD)


def _prediction_table(record: Scaling, medium: str, network: str) -> Table:
    rows = []
    remarks = []
    for name in _schemes(record):
        try:
            redundancy = Scheme.of(name, 1024, record.redundancy).redundancy
            remarks.append("")
        except ValueError:
            redundancy = Scheme.of(name, 1024).redundancy
            remarks.append(
                f"For r = {redundancy}, since 1,024 cannot have r = {record.redundancy}."
            )
        rates = [record.predict(name, 1024, link, medium, redundancy) for link in _LINKS]
        rows.append((_STYLES[name][0], *map(wording.rate, rates)))
    links = [f"{link / 1000:g} Gbit/s" for link in _LINKS]
    columns = (f"Predicted examples/s of 1,024 workers on {network}", *links)
    return Table(f"Prediction: 1,024 workers on {network}", columns, rows, remarks, folded=True)


def _cells(point: ScalePoint) -> tuple[str, ...]:
    name = f"{point.replicas} × {_name(point)}" if point.replicas > 1 else _name(point)
    if not (point.throughput and point.speedup):
        return (name, point.status.replace("_", " "), *["–"] * 5)
    ratio, interval = wording.ratio(point.speedup, point.interval)
    return (
        name,
        wording.rate(point.throughput),
        f"{ratio} ({interval})" if interval else "–",
        f"{point.efficiency:.0%}",
        wording.milliseconds(point.compute) if point.compute else "–",
        wording.milliseconds(point.communication) if point.communication else "–",
        wording.size(point.bytes_per_step) if point.bytes_per_step else "–",
    )


def _prediction_check(record: Scaling, notes: list[str]) -> list[Table]:
    """Return the table of predicted against measured steps, if any, and add a note on them."""
    ratios = []
    rows = []
    for point in record.points:
        if point.predicted_step and point.step:
            ratios.append(point.predicted_step / point.step)
            times = map(wording.milliseconds, (point.predicted_step, point.step))
            rows.append((_name(point), str(point.replicas), *times, f"{ratios[-1]:.2f}"))
    if not rows:
        return []
    notes.append(
        f"Where it could be checked, the predicted step was {min(ratios):.2f} to {max(ratios):.2f}"
        f" of the measured one ({median(ratios):.2f} in the median)."
    )
    columns = ("Scheme", "Replicas", "Predicted step", "Measured step", "Ratio")
    return [Table("The prediction against the measurements", columns, rows, folded=True)]


def figure(record: Scaling) -> Figure:
    drawn = canvas.Picture(figsize=(canvas.WIDTH, 5.8), facecolor="white", layout="constrained")
    # With subfigures, long labels narrow one row only.
    above, below = drawn.subfigures(2, height_ratios=[1.3, 1], squeeze=False)[:, 0]
    throughput, prediction = above.subplots(1, 2)
    step, sent = below.subplots(1, 2)
    largest = _largest(record)
    if not largest:
        titles = ("Throughput", "Prediction", "A step", "Bytes")
        for axes, title in zip(drawn.axes, titles, strict=True):
            canvas.empty_plot(axes, title, "Not measured.")
        return drawn
    _draw_throughput(throughput, record)
    _draw_prediction(prediction, record)
    above.legend(
        loc="outside lower center", ncols=4, fontsize=8, frameon=False, labelcolor=canvas.INK
    )
    _draw_steps(step, sent, largest)
    return drawn


def _draw_steps(step: Axes, sent: Axes, points: list[ScalePoint]) -> None:
    names = list(map(_name, points))
    slots = len(names) + 2
    parts = [
        ([1000 * (point.compute or 0) for point in points], canvas.GREY, "compute"),
        ([1000 * (point.communication or 0) for point in points], canvas.BLUE, "communication"),
    ]
    totals = [wording.rate(1000 * (point.step or 1)) for point in points]
    title = f"A step of {wording.counted(points[0].replicas, 'replica')} (ms)"
    canvas.bars(step, title, names, parts, totals, slots=slots)

    sizes = [point.bytes_per_step or 0 for point in points]
    layer = (sizes, [_STYLES[point.scheme][1] for point in points], "")
    canvas.bars(sent, "Sent in a step", names, [layer], list(map(wording.size, sizes)), slots=slots)
    sent.xaxis.set_major_formatter(EngFormatter("B"))


def _draw_throughput(axes: Axes, record: Scaling) -> None:
    alone = record.points[0].throughput or 1
    sizes = sorted({point.replicas for point in record.points})
    ideal = [alone * size for size in sizes]
    axes.plot(sizes, ideal, "--", color=canvas.GREY, linewidth=1, label="100% efficient")
    for name in _schemes(record):
        label, colour, marker = _STYLES[name]
        rates = {
            point.replicas: point.throughput
            for point in record.points[1:]
            if point.throughput and point.scheme == name
        }
        if rates:
            line = ([1, *rates], [alone, *rates.values()])
            axes.plot(*line, color=colour, marker=marker, markersize=5, label=label)
    axes.scatter([1], [alone], color=canvas.GREY, zorder=5, s=45)
    canvas.style(axes, f"Examples/s, {_link(record)}", "replicas")
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
    axes.set(xticks=sizes, ylim=(0, 1.1 * axes.get_ylim()[1]))


def _draw_prediction(axes: Axes, record: Scaling) -> None:
    link = record.link_mbps or 10_000
    medium = _shared_medium(record) if record.link_mbps else "switched"
    for name in _schemes(record):
        rates = {}
        for size in _SIZES:
            with contextlib.suppress(ValueError):  # this size cannot have that redundancy
                rates[size] = record.predict(name, size, link, medium, record.redundancy)
        _, colour, marker = _STYLES[name]
        line = (list(rates), list(rates.values()))
        axes.plot(*line, ":", color=colour, marker=marker, markersize=4, markerfacecolor="none")
    axes.set(xscale="log", yscale="log")
    canvas.style(
        axes, f"Predicted examples/s, {link:,g} Mbit/s {medium}", "workers, with a machine each"
    )
    axes.set_xticks(_SIZES, [f"{size:,}" for size in _SIZES])
    canvas.plain_log_ticks(axes.yaxis)
    axes.tick_params(axis="x", which="minor", labelbottom=False)


def frame(record: Scaling) -> pd.DataFrame:
    names = [*saved_fields(ScalePoint), "efficiency", "communication"]
    return pd.DataFrame([{name: getattr(point, name) for name in names} for point in record.points])


def quiz(record: Scaling) -> list[QuizItem]:
    most = max((point.replicas for point in record.points), default=1)
    gains = {
        _STYLES[point.scheme][0]: point.interval
        for point in record.points
        if point.replicas == most > 1
    }
    return which_is_best(f"Which scheme is fastest with {most} replicas?", gains)


VIEW = answer_view(section, figure, frame, quiz)
