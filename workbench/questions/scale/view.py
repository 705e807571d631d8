"""Throughput against replicas, compute against communication, bytes, and the projection to large clusters."""

import contextlib
from statistics import median

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from workbench.config.schemes import NAMES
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
_SIZES, _LINKS = (4, 16, 64, 256, 1024), (100, 1_000, 10_000, 100_000)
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
    return (
        f"{label}, r = {point.redundancy}"
        if point.scheme in {"presummed", "coded", "tolerant"}
        else label
    )


def _shared_medium(record: Scaling) -> str:
    return "multicast" if record.multicast else "unicast"


def _link(record: Scaling) -> str:
    return (
        f"emulated {record.link_mbps:g} Mbit/s {_shared_medium(record)} link"
        if record.link_mbps
        else "loopback"
    )


def _largest(record: Scaling) -> list[ScalePoint]:
    measured = [point for point in record.points if point.throughput]
    most = max((point.replicas for point in measured), default=0)
    return [point for point in measured if point.replicas == most]


def _schemes(record: Scaling) -> list[str]:
    return [
        name for name in NAMES if any(p.scheme == name and p.replicas > 1 for p in record.points)
    ] or list(NAMES)


def section(record: Scaling) -> Section:
    sentences = [record.message] if record.message else []
    notes, tables = [], []
    if (largest := _largest(record)) and largest[0].replicas > 1:
        best = max(largest, key=lambda point: point.speedup or 0)
        ratio, interval = wording.ratio(best.speedup or 1, best.interval)
        link = f"an {_link(record)}" if record.link_mbps else _link(record)
        late = (
            f", one of them {wording.milliseconds(record.straggler)} late"
            if record.straggler
            else ""
        )
        sentences.append(
            f"With {best.replicas} replicas over {link}{late}, {_name(best)} measured fastest:"
            f" {ratio} one replica ({interval}), an efficiency of {best.efficiency:.0%}."
        )
        sentences += (
            ["No scheme was shown to beat one replica."]
            if verdict_on(best.interval) != "faster"
            else []
        )
    elif largest:
        sentences.append(
            f"One replica trains {wording.rate(largest[0].throughput or 1)} examples/s."
        )
    if record.points:
        remarks = [point.message or wording.staleness(point.staleness) for point in record.points]
        tables.append(
            Table("Each scheme, as measured", _COLUMNS, list(map(_cells, record.points)), remarks)
        )
    if costs := record.costs:
        notes.append(
            "All replicas are processes on this machine, each with"
            f" {wording.counted(record.threads, 'thread')} and a batch of {costs.batch_size:,}. The"
            f" gradient takes {wording.size(costs.gradient_bytes)}."
        )
        tables += _prediction_check(record, notes)
        tables.append(_prediction_table(record, "switched", "a switch"))
        tables.append(_prediction_table(record, "multicast", "one shared multicast link"))
    picture = _PICTURE if record.costs else ""
    return Section(
        "Scaling", " ".join(sentences), picture, tables=tables, notes=notes, method=_METHOD
    )


def _prediction_table(record: Scaling, medium: str, network: str) -> Table:
    columns = (
        f"Predicted examples/s of 1,024 workers on {network}",
        *(f"{link / 1000:g} Gbit/s" for link in _LINKS),
    )
    rows = [
        (
            _STYLES[name][0],
            *(wording.rate(record.predict(name, 1024, link, medium)) for link in _LINKS),
        )
        for name in _schemes(record)
    ]
    return Table(f"Prediction: 1,024 workers on {network}", columns, rows, folded=True)


def _cells(point: ScalePoint) -> tuple[str, ...]:
    name = f"{point.replicas} × {_name(point)}" if point.replicas > 1 else _name(point)
    if not (point.throughput and point.speedup):
        return (name, point.status.replace("_", " "), *"–" * 5)
    speedup = (
        "{} ({})".format(*wording.ratio(point.speedup, point.interval)) if point.interval else "–"
    )
    times = (
        wording.milliseconds(part) if part else "–" for part in (point.compute, point.communication)
    )
    sent = wording.size(point.bytes_per_step) if point.bytes_per_step else "–"
    return (name, wording.rate(point.throughput), speedup, f"{point.efficiency:.0%}", *times, sent)


def _prediction_check(record: Scaling, notes: list[str]) -> list[Table]:
    pairs = [(p, p.predicted_step, p.step) for p in record.points if p.predicted_step and p.step]
    if not pairs:
        return []
    ratios = [predicted / step for _, predicted, step in pairs]
    notes.append(
        f"Where it could be checked, the predicted step was {min(ratios):.2f} to {max(ratios):.2f}"
        f" of the measured one ({median(ratios):.2f} in the median)."
    )
    rows = [
        (
            _name(p),
            str(p.replicas),
            *map(wording.milliseconds, (predicted, step)),
            f"{predicted / step:.2f}",
        )
        for p, predicted, step in pairs
    ]
    columns = ("Scheme", "Replicas", "Predicted step", "Measured step", "Ratio")
    return [Table("The prediction against the measurements", columns, rows, folded=True)]


def figure(record: Scaling) -> Figure:
    drawn = canvas.Picture(figsize=(canvas.WIDTH, 5.8), facecolor="white", layout="constrained")
    # Long labels narrow one row only.
    above, below = drawn.subfigures(2, height_ratios=[1.3, 1], squeeze=False)[:, 0]
    axes = dict(zip("abcd", (*above.subplots(1, 2), *below.subplots(1, 2)), strict=True))
    if not (largest := _largest(record)):
        for key, title in zip("abcd", ("Throughput", "Prediction", "A step", "Bytes"), strict=True):
            canvas.empty_plot(axes[key], title, "Not measured.")
        return drawn
    _measured(axes["a"], record)
    _predicted(axes["b"], record)
    above.legend(
        loc="outside lower center", ncols=4, fontsize=8, frameon=False, labelcolor=canvas.INK
    )
    names, size = list(map(_name, largest)), wording.counted(largest[0].replicas, "replica")
    parts = [
        ([1000 * (point.compute or 0) for point in largest], canvas.GREY, "compute"),
        ([1000 * (point.communication or 0) for point in largest], canvas.BLUE, "communication"),
    ]
    steps = [wording.rate(1000 * (point.step or 1)) for point in largest]
    canvas.bars(axes["c"], f"A step of {size} (ms)", names, parts, steps, slots=len(names) + 2)
    sent = [point.bytes_per_step or 0 for point in largest]
    layer = (sent, [_STYLES[point.scheme][1] for point in largest], "")
    canvas.bars(
        axes["d"],
        "Sent in a step",
        names,
        [layer],
        list(map(wording.size, sent)),
        slots=len(names) + 2,
    )
    axes["d"].xaxis.set_major_formatter(EngFormatter("B"))
    return drawn


def _measured(axes: Axes, record: Scaling) -> None:
    alone, sizes = (
        record.points[0].throughput or 1,
        sorted({point.replicas for point in record.points}),
    )
    axes.plot(
        sizes,
        [alone * size for size in sizes],
        "--",
        color=canvas.GREY,
        linewidth=1,
        label="100% efficient",
    )
    for name in _schemes(record):
        label, colour, marker = _STYLES[name]
        own = [p for p in record.points if p.throughput and (p.scheme == name or p.replicas == 1)]
        if len(own) > 1:
            rates = [point.throughput or 0 for point in own]
            axes.plot(
                [point.replicas for point in own],
                rates,
                color=colour,
                marker=marker,
                markersize=5,
                label=label,
            )
    axes.scatter([1], [alone], color=canvas.GREY, zorder=5, s=45)
    canvas.style(axes, f"Examples/s, {_link(record)}", "replicas")
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
    axes.set(xticks=sizes, ylim=(0, 1.1 * axes.get_ylim()[1]))


def _predicted(axes: Axes, record: Scaling) -> None:
    link, medium = (
        (record.link_mbps, _shared_medium(record)) if record.link_mbps else (10_000, "switched")
    )
    for name in _schemes(record):
        points = []
        for size in _SIZES:
            with contextlib.suppress(ValueError):
                points.append((size, record.predict(name, size, link, medium, record.redundancy)))
        if points:
            _, colour, marker = _STYLES[name]
            sizes, rates = zip(*points, strict=True)
            axes.plot(
                sizes, rates, ":", color=colour, marker=marker, markersize=4, markerfacecolor="none"
            )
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
