"""One table and one plot: each variant's latency against its size, with its accuracy."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.questions.compress.labels import number_points
from workbench.questions.compress.record import (
    KERAS,
    SAVED_MODEL,
    TFLITE,
    UNTRAINED,
    Compression,
    Variant,
    is_within,
    unchanged_in,
)
from workbench.results.base import saved_fields
from workbench.views import canvas, text, wording
from workbench.views.quiz import QuizItem, which_is_best
from workbench.views.report import Rendered
from workbench.views.section import Section, Table
from workbench.views.view import View, answer_view

_ENDINGS = {"litert": TFLITE, "keras_predict": KERAS, "keras_call": KERAS}
_TITLES = {
    "keras_predict": "Keras predict",
    "keras_call": "Keras call",
    "tf_function": "tf.function",
    "xla": "XLA",
    "litert_float32": "LiteRT float32",
    "litert_float16": "LiteRT float16",
    "litert_int8_dynamic": "LiteRT dynamic INT8",
    "litert_int8_full": "LiteRT full INT8",
    "litert_int8_mixed": "LiteRT mixed INT8",
    "litert_int4": "LiteRT INT4",
    "litert_int4_mixed": "LiteRT mixed INT4",
}
_LEGEND = {
    canvas.GREEN: "recommended",
    canvas.BLUE: "within the tolerance",
    canvas.RED: "loses more",
    canvas.GREY: "TensorFlow, unchanged",
}
_DETAILS = (
    "Variant",
    "Name in code",
    "Latency (ms)",
    "Examples/s",
    "Over tf.function",
    "Metric lost",
    "Memory",
)
_PICTURE = (
    "Latency against size for each variant, and bars of what each loses. The table has the numbers."
)
_METHOD = (
    "Each variant ran in a process of its own, and all took short turns in random order. Latency is"
    " for a batch of one, from NumPy arrays to NumPy arrays; LiteRT ran on one thread, and"
    " TensorFlow on all. Memory is what loading and running added to the process's peak. Sizes are"
    " without the optimizer, and compressed as by gzip. The metric's interval comes from a"
    " jackknife over the examples; a loss is measured on the same examples, and so is known more"
    " closely. Pruned variants were also fine-tuned, which alone can raise the metric."
)


def title(name: str) -> str:
    """Return a variant's name in words."""
    if pruned := re.fullmatch(r"pruned_([\d.]+|structured)(_int8)?", name):
        how = "pruned by structure" if pruned[1] == "structured" else f"{pruned[1]}% pruned"
        return f"{how}, INT8" if pruned[2] else how
    return _TITLES.get(name, name)


def _cell(show: Callable[[float], str], value: float | None) -> str:
    return show(value) if value else "–"


def _span(show: Callable[[float], str], interval: tuple[float, float] | None) -> str:
    return " to ".join(map(show, interval)) if interval else "–"


def _metric(variant: Variant) -> str:
    if variant.metric is None:
        return "–"
    if not variant.metric_interval:
        return f"{variant.metric:#.3g}"
    return f"{variant.metric:#.3g} ± {variant.metric_interval[1] - variant.metric:.2g}"


def _drop(record: Compression, drop: float) -> str:
    return f"{drop:.1%}" if record.drop_is_relative or not record.metric else f"{drop:.3f}"


def _remarks(variant: Variant) -> Iterator[str]:
    if variant.message:
        yield variant.message
    if variant.against_unchanged == "slower":
        # Magnitude pruning sets weights to zero, and removes none.
        gain = "it has fewer non-zero weights" if variant.sparsity else "smaller"
        yield f"It is slower than {title(unchanged_in(variant.runtime))}, though {gain}."
    if variant.float_layers:
        yield f"Still in float: {', '.join(variant.float_layers)}."


def _cells(variant: Variant) -> tuple[str, ...]:
    if variant.status != "ok":
        return (title(variant.name), variant.status.replace("_", " "), *["–"] * 6)
    return (
        title(variant.name),
        _cell(wording.milliseconds, variant.latency),
        _cell(wording.milliseconds, variant.latency_p95),
        _cell(wording.rate, variant.throughput),
        _cell(wording.size, variant.size),
        _cell(wording.size, variant.compressed_size),
        _metric(variant),
        "–" if variant.agreement is None else f"{variant.agreement:.1%}",
    )


def _table(variants: list[Variant], metric: str | None = None, batch: str = "Examples/s") -> Table:
    columns = (
        "Variant",
        "Latency",
        "p95",
        batch,
        "Size",
        "Zipped",
        metric or "Metric",
        "Agreement",
    )
    remarks = [" ".join(_remarks(variant)) for variant in variants]
    return Table("The variants", columns, list(map(_cells, variants)), remarks)


def _details(record: Compression) -> Table:
    def row(variant: Variant) -> tuple[str, ...]:
        speedup = "–"
        if variant.speedup:
            speedup = "{} ({})".format(*wording.ratio(variant.speedup, variant.interval))
        return (
            title(variant.name),
            variant.name,
            _span(lambda seconds: wording.rate(1000 * seconds), variant.latency_interval),
            _span(wording.rate, variant.throughput_interval),
            speedup,
            _span(lambda drop: _drop(record, drop), variant.drop_interval),
            _cell(wording.size, variant.memory),
        )

    made = [variant for variant in record.variants if variant.status == "ok"]
    notes = [" ".join(variant.notes) for variant in made]
    return Table(
        "95% intervals, memory and notes", _DETAILS, list(map(row, made)), notes, folded=True
    )


def _limits(record: Compression) -> str:
    limits = f"{_drop(record, record.tolerance)} of the original's {record.metric or 'predictions'}"
    if record.max_size:
        limits += f" and {wording.size(record.max_size)}"
    if record.max_latency:
        limits += f" and {wording.milliseconds(record.max_latency)}"
    return limits


def _recommendation(record: Compression, best: Variant) -> str:
    speed = _cell(wording.milliseconds, best.latency)
    if best.speedup:
        ratio, interval = wording.ratio(best.speedup, best.interval)
        speed += f", {ratio} as fast as tf.function ({interval})"
    if best.metric is None:
        quality = f"{best.agreement:.1%} agreement"
    else:
        quality = f"{record.metric} {best.metric:#.3g}"
    return f"Ship “{title(best.name)}”: {speed}, {_cell(wording.size, best.size)}, {quality}."


def _notes(record: Compression, best: Variant | None) -> Iterator[str]:
    if best:
        yield f"That is the quickest within {_limits(record)}, or a smaller one about as quick."
        if best.name.startswith("pruned") and (best.drop or 0) < 0:
            yield (
                "It beats the original through its fine-tuning, so the original had more to learn."
            )
        if best.drop_interval and best.drop_interval[1] > record.tolerance:
            yield (
                "On these examples its true loss could be up to"
                f" {_drop(record, best.drop_interval[1])}. More validation data would narrow that."
            )
    examples = f"{record.examples:,} examples"
    if record.metric:
        yield f"The {record.metric} and the agreement come from {examples} of validation data."
    else:
        yield (
            "There is no validation data with labels, so only agreement is reported, on"
            f" {examples}."
        )


def section(record: Compression) -> Section:
    sentences = [record.message]
    code = ""
    best = record.recommended
    if best:
        sentences.append(_recommendation(record, best))
        path = f"model{_ENDINGS.get(best.runtime, SAVED_MODEL)}"
        code = (
            f"# To run the variant {best.name}, once you have saved it as {path}:\n"
            f"{best.code(path)}"
        )
    elif record.variants and record.status == "ok":
        sentences.append(f"No variant is within {_limits(record)}. Loosen a limit.")
    if record.looks_untrained:
        sentences.append(f"{UNTRAINED}.")
    tables = []
    notes: list[str] = []
    if record.variants:
        batch = f"Examples/s at {record.batch_size}"
        tables = [_table(record.variants, record.metric, batch), _details(record)]
        notes += _notes(record, best)
    sentence = " ".join(filter(None, sentences))
    picture = _PICTURE if _measured(record.variants) else ""
    return Section("Inference", sentence, picture, (), code, tables, notes, _METHOD)


def _measured(variants: list[Variant]) -> list[Variant]:
    return [variant for variant in variants if variant.latency and variant.size]


def figure(record: Compression) -> Figure:
    return scatter(record.variants, record.recommended, record.tolerance, record.metric)


def scatter(
    variants: list[Variant], best: Variant | None, tolerance: float, metric: str | None
) -> Figure:
    """Draw numbered points, since many lie close together, and beside them their key."""
    shown = _measured(variants)
    drawn, axes = canvas.picture(max(3.2, 1.1 + 0.21 * len(shown)), "ab", width_ratios=[1.7, 1])
    plot, key = axes.values()
    if not shown:
        canvas.empty_plot(plot, "Latency against size", "Not measured.")
        key.set_axis_off()
        return drawn
    colours = [_colour(variant, best, tolerance) for variant in shown]
    points = [((variant.size or 0) / 1e3, 1e3 * (variant.latency or 0)) for variant in shown]
    for point, colour in zip(points, colours, strict=True):
        style: dict[str, Any] = {"s": 45, "zorder": 3}
        if colour == canvas.GREEN:
            style = {"marker": "*", "s": 170, "zorder": 4}
        plot.scatter(*point, color=colour, edgecolors="white", linewidths=0.6, **style)
    for colour, label in _LEGEND.items():
        if colour in colours:
            plot.scatter([], [], color=colour, label=label)
    plot.set(xscale="log", yscale="log")
    plot.margins(0.1)
    canvas.style(plot, "Latency at a batch of 1 (ms)", "size on disk (kB)")
    canvas.plain_log_ticks(plot.xaxis)
    canvas.plain_log_ticks(plot.yaxis)
    drawn.legend(
        loc="outside lower left", ncols=4, fontsize=8, frameon=False, labelcolor=canvas.INK
    )
    _key(key, shown, colours, metric)
    number_points(plot, points)
    return drawn


def _colour(variant: Variant, best: Variant | None, tolerance: float) -> str:
    if variant is best:
        return canvas.GREEN
    if variant.name == variant.runtime:
        return canvas.GREY
    return canvas.BLUE if is_within(variant.drop, tolerance) else canvas.RED


def _key(axes: Axes, shown: list[Variant], colours: list[str], metric: str | None) -> None:
    values = [(variant.metric if metric else variant.agreement) or 0 for variant in shown]
    labels = [f"{title(variant.name)}  {number:2}" for number, variant in enumerate(shown, start=1)]
    ranges = [variant.metric_interval for variant in shown]
    notes = [f"{value:#.3g}" for value in values]
    bars = ([max(0, value) for value in values], colours, "")
    canvas.bars(
        axes, canvas.printable(metric or "agreement"), labels, [bars], notes, ranges, slots=6
    )
    # Each label is on one line, since the rows are too low for two.
    axes.set_yticks(range(len(labels)), list(map(canvas.printable, labels)), parse_math=False)


def frame(record: Compression) -> pd.DataFrame:
    best = record.recommended
    is_best = [variant is best for variant in record.variants]
    return _variant_frame(record.variants).assign(recommended=is_best)


def _variant_frame(variants: list[Variant]) -> pd.DataFrame:
    table = pd.DataFrame(map(vars, variants), columns=list(saved_fields(Variant)))
    return table.drop(columns=["inputs", "input_types", "custom_objects"])


def quiz(record: Compression) -> list[QuizItem]:
    speeds: dict[str, tuple[float, float] | None] = {}
    for variant in record.variants:
        interval = variant.latency_interval
        speeds[title(variant.name)] = (-interval[1], -interval[0]) if interval else None
    return which_is_best("Which variant answers a single example soonest?", speeds)


VIEW = answer_view(section, figure, frame, quiz)
VARIANT_VIEW = View(
    frame=lambda variant: _variant_frame([variant]),
    figure=lambda variant: scatter(
        [variant], None, 1, None if variant.metric is None else "metric"
    ),
    text=lambda variant: f"{variant.name}\n{text.aligned(_table([variant]))}",
    parts=lambda variant, _: [
        Rendered(Section("Variant", "", tables=[_table([variant])]), variant.name)
    ],
)
