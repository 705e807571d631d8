"""One table and one plot: each variant's latency against its size, with its accuracy."""

import re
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
    """A variant's name in words."""
    if pruned := re.fullmatch(r"pruned_([\d.]+|structured)(_int8)?", name):
        how = "pruned by structure" if pruned[1] == "structured" else f"{pruned[1]}% pruned"
        return f"{how}, INT8" if pruned[2] else how
    return _TITLES.get(name, name)


def _metric(variant: Variant) -> str:
    if variant.metric is None:
        return "–"
    margin = (
        f" ± {(variant.metric_interval[1] - variant.metric):.2g}" if variant.metric_interval else ""
    )
    return f"{variant.metric:#.3g}{margin}"


def _drop(record: Compression, drop: float) -> str:
    return f"{drop:.1%}" if record.drop_is_relative or not record.metric else f"{drop:.3f}"


def remarks(variant: Variant) -> list[str]:
    found = [variant.message] if variant.message else []
    if variant.against_unchanged == "slower":
        whole = "litert_float32" if variant.runtime == "litert" else "tf_function"
        found.append(
            f"It is slower than {title(whole)}, though"
            f" {'it has fewer weights' if variant.sparsity else 'smaller'}."
        )
    if variant.float_layers:
        found.append(f"Still in float: {', '.join(variant.float_layers)}.")
    return found


def cells(variant: Variant) -> tuple[str, ...]:
    if variant.status != "ok":
        return (title(variant.name), variant.status.replace("_", " "), *"–" * 6)
    times = (
        wording.milliseconds(seconds) if seconds else "–"
        for seconds in (variant.latency, variant.latency_p95)
    )
    sizes = (
        wording.size(size) if size else "–" for size in (variant.size, variant.compressed_size)
    )
    speed = wording.rate(variant.throughput) if variant.throughput else "–"
    agreement = "–" if variant.agreement is None else f"{variant.agreement:.1%}"
    return (title(variant.name), *times, speed, *sizes, _metric(variant), agreement)


def table(
    variants: list[Variant], metric: str | None = "Metric", batch: str = "Examples/s"
) -> Table:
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
    return Table(
        "The variants",
        columns,
        list(map(cells, variants)),
        [" ".join(remarks(each)) for each in variants],
    )


def _details(record: Compression) -> Table:
    def row(variant: Variant) -> tuple[str, ...]:
        latency = " to ".join(wording.rate(1000 * end) for end in variant.latency_interval or ())
        speed = " to ".join(map(wording.rate, variant.throughput_interval or ()))
        ratio = (
            "{} ({})".format(*wording.ratio(variant.speedup, variant.interval))
            if variant.speedup
            else ""
        )
        drop = " to ".join(_drop(record, end) for end in variant.drop_interval or ())
        memory = wording.size(variant.memory) if variant.memory else ""
        return (
            title(variant.name),
            variant.name,
            *(cell or "–" for cell in (latency, speed, ratio, drop, memory)),
        )

    made = [variant for variant in record.variants if variant.status == "ok"]
    columns = (
        "Variant",
        "Name in code",
        "Latency (ms)",
        "Examples/s",
        "Over tf.function",
        "Metric lost",
        "Memory",
    )
    notes = [" ".join(variant.notes) for variant in made]
    return Table(
        "95% intervals, memory and notes", columns, list(map(row, made)), notes, folded=True
    )


def _limits(record: Compression) -> str:
    limits = [
        f"{_drop(record, record.tolerance)} of the original's {record.metric or 'predictions'}"
    ]
    limits += [wording.size(record.max_size)] if record.max_size else []
    return " and ".join(
        limits + ([wording.milliseconds(record.max_latency)] if record.max_latency else [])
    )


def section(record: Compression) -> Section:
    sentences = [record.message] if record.message else []
    notes, code, best = [], "", record.recommended
    if best and best.latency and best.size and best.drop is not None:
        speed = wording.milliseconds(best.latency)
        if best.speedup:
            speed += ", {} as fast as tf.function ({})".format(
                *wording.ratio(best.speedup, best.interval)
            )
        quality = (
            f"{best.agreement:.1%} agreement"
            if best.metric is None
            else f"{record.metric} {best.metric:#.3g}"
        )
        sentences.append(
            f"Ship “{title(best.name)}”: {speed}, {wording.size(best.size)}, {quality}."
        )
        notes.append(
            f"That is the quickest within {_limits(record)}, or a smaller one about as quick."
        )
        if best.name.startswith("pruned") and best.drop < 0:
            notes.append(
                "It beats the original through its fine-tuning, so the original had more to learn."
            )
        if best.drop_interval and best.drop_interval[1] > record.tolerance:
            most = _drop(record, best.drop_interval[1])
            notes.append(
                f"On these examples its true loss could be up to {most}. More validation data would"
                " narrow that."
            )
        path = f"model{_ENDINGS.get(best.runtime, SAVED_MODEL)}"
        code = (
            f"# To run the variant {best.name}, once you have saved it as"
            f" {path}:\n{best.code(path)}"
        )
    elif record.variants and record.status == "ok":
        sentences.append(f"No variant is within {_limits(record)}. Loosen a limit.")
    sentences += [f"{UNTRAINED}."] if record.looks_untrained else []
    tables = []
    if record.variants:
        examples = f"{record.examples:,} examples"
        if record.metric:
            notes.append(
                f"The {record.metric} and the agreement come from {examples} of validation data."
            )
        else:
            notes.append(
                "There is no validation data with labels, so only agreement is reported, on"
                f" {examples}."
            )
        tables = [
            table(record.variants, record.metric, f"Examples/s at {record.batch_size}"),
            _details(record),
        ]
    picture = _PICTURE if _drawn(record.variants) else ""
    return Section("Inference", " ".join(sentences), picture, (), code, tables, notes, _METHOD)


def _drawn(variants: list[Variant]) -> list[Variant]:
    return [variant for variant in variants if variant.latency and variant.size]


def figure(record: Compression) -> Figure:
    return scatter(record.variants, record.recommended, record.tolerance, record.metric)


def scatter(
    variants: list[Variant], best: Variant | None, tolerance: float, metric: str | None
) -> Figure:
    """Points carry numbers, since many lie close together. The list beside them is their key."""
    shown = _drawn(variants)
    drawn, axes = canvas.picture(max(3.2, 1.1 + 0.21 * len(shown)), "ab", width_ratios=[1.7, 1])
    if not shown:
        canvas.empty_plot(axes["a"], "Latency against size", "Not measured.")
        axes["b"].set_axis_off()
        return drawn
    colours = [_colour(variant, best, tolerance) for variant in shown]
    points = [((variant.size or 0) / 1e3, 1e3 * (variant.latency or 0)) for variant in shown]
    for point, variant, colour in zip(points, shown, colours, strict=True):
        style: dict[str, Any] = (
            {"marker": "*", "s": 170, "zorder": 4} if variant is best else {"s": 45, "zorder": 3}
        )
        axes["a"].scatter(*point, color=colour, edgecolors="white", linewidths=0.6, **style)
    kinds = {
        canvas.GREEN: "recommended",
        canvas.BLUE: "within the tolerance",
        canvas.RED: "loses more",
        canvas.GREY: "TensorFlow, unchanged",
    }
    for colour in (colour for colour in kinds if colour in colours):
        axes["a"].scatter([], [], color=colour, label=kinds[colour])
    axes["a"].set(xscale="log", yscale="log")
    axes["a"].margins(0.1)
    canvas.style(axes["a"], "Latency at a batch of 1 (ms)", "size on disk (kB)")
    for axis in (axes["a"].xaxis, axes["a"].yaxis):
        canvas.plain_log_ticks(axis)
    drawn.legend(
        loc="outside lower left", ncols=4, fontsize=8, frameon=False, labelcolor=canvas.INK
    )
    _key(axes["b"], shown, colours, metric)
    number_points(axes["a"], points)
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
    ranges = [variant.metric_interval if metric else None for variant in shown]
    notes = [f"{value:#.3g}" for value in values]
    bars = ([max(0, value) for value in values], colours, "")
    canvas.bars(
        axes, canvas.printable(metric or "agreement"), labels, [bars], notes, ranges, slots=6
    )
    # Each label is on one line, since the rows are too low for two.
    axes.set_yticks(range(len(labels)), list(map(canvas.printable, labels)), parse_math=False)


def frame(record: Compression) -> pd.DataFrame:
    return variant_frame(record.variants).assign(
        recommended=[v is record.recommended for v in record.variants]
    )


def variant_frame(variants: list[Variant]) -> pd.DataFrame:
    names = [
        name
        for name in saved_fields(Variant)
        if name not in {"inputs", "input_types", "custom_objects"}
    ]
    return pd.DataFrame(
        [[getattr(variant, name) for name in names] for variant in variants], columns=names
    )


def quiz(record: Compression) -> list[QuizItem]:
    speeds = {
        title(each.name): (span := each.latency_interval) and (-span[1], -span[0])
        for each in record.variants
    }
    return which_is_best("Which variant answers a single example soonest?", speeds)


VIEW = answer_view(section, figure, frame, quiz)
VARIANT_VIEW = View(
    frame=lambda variant: variant_frame([variant]),
    figure=lambda variant: scatter(
        [variant], None, 1, None if variant.metric is None else "metric"
    ),
    text=lambda variant: f"{variant.name}\n{text.aligned(table([variant]))}",
    parts=lambda variant, _: [
        Rendered(Section("Variant", "", tables=[table([variant])]), variant.name)
    ],
)
