"""What takes the memory, and the peak against the batch size."""

from collections import Counter
from math import inf

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.questions.capacity.record import Capacity
from workbench.results.trial import Trial
from workbench.views import canvas, wording
from workbench.views.quiz import QuizItem, which_range
from workbench.views.section import Section, Table, trial_rows, trial_table
from workbench.views.view import answer_view

_LISTED = 12  # layers at most
_PICTURE = (
    "Bars of what takes the memory, and the peak against the batch size. The tables have the"
    " numbers."
)
_METHOD = (
    "The parts are added up from the sizes of tensors, and the runtime is what remains of the peak."
    " Each batch size ran in a burst of its own under the limit; peaks for other sizes are"
    " predicted from those."
)


def _size(record: Capacity, burst: Trial) -> int:
    """Return the burst's batch size. The one at the user's own size has no such knob."""
    config = burst.effective if burst.status == "ok" else burst.config
    return config.batch_size or (record.footprint.batch_size if record.footprint else 0)


def _parts(record: Capacity) -> dict[str, int]:
    return {name: size for name, size in record.breakdown.items() if size}


def _in_megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f}" if size >= 10**7 else f"{size / 1e6:.2g}"


def _sentence(record: Capacity) -> str:
    largest = record.max_batch_size
    if not (record.footprint and largest):
        return record.message
    own = record.footprint.batch_size
    limit = wording.megabytes(record.max_memory)
    peak = wording.megabytes(record.predict(largest) or 0)
    words = f"{record.message} The largest batch that ran within {limit} is {largest:,}, at {peak}."
    if largest >= own:
        words += f" Yours, {own:,}, fits."
    elif record.config:
        name = wording.setting_name(record.config)
        words += f" Yours, {own:,}, does not fit, but {name} does, with the same effective batch."
    elif record.status == "ok":
        words += f" Yours, {own:,}, does not fit, and no way to keep it did."
    return words.lstrip()


def section(record: Capacity) -> Section:
    options = trial_rows(record.reference, record.options, record.examined)
    tables = trial_table(options, "Ways to keep your batch")
    known = record.footprint
    if known:
        parts = _parts(record)
        for name, size in Counter(known.activations).most_common(_LISTED):
            parts[f"activations of {name}"] = size
        sizes = [(name, f"{_in_megabytes(size)} MB") for name, size in parts.items()]
        columns = ("Part", f"At a batch of {known.batch_size:,}")
        tables.append(Table("What takes the memory", columns, sizes, folded=True))
    if record.bursts:
        rows = [
            (
                f"{_size(record, burst):,}",
                wording.megabytes(burst.peak) if burst.peak else "–",
                burst.status.replace("_", " "),
            )
            for burst in record.bursts
        ]
        tables.append(
            Table("The bursts", ("Batch size", "Peak memory", "Status"), rows, folded=True)
        )
    picture = _PICTURE if known else ""
    return Section("Capacity", _sentence(record), picture, tables=tables, method=_METHOD)


def figure(record: Capacity) -> Figure:
    drawn, axes = canvas.picture(2.8, "ab")
    if record.footprint:
        own = record.footprint.batch_size
        title = f"MB at a batch of {own:,}"
        if own > (record.max_batch_size or 0):
            title += " (predicted)"
        parts = _parts(record)
        values = [size / 1e6 for size in parts.values()]
        notes = list(map(_in_megabytes, parts.values()))
        canvas.bars(axes["a"], title, list(parts), [(values, canvas.GREEN, "")], notes, slots=6)
    else:
        canvas.empty_plot(axes["a"], "Memory", "Not measured.")
    _draw_peaks(axes["b"], record)
    return drawn


def _draw_peaks(axes: Axes, record: Capacity) -> None:
    measured = [(_size(record, burst), burst.peak / 1e6) for burst in record.bursts if burst.peak]
    if not measured:
        canvas.empty_plot(axes, "Peak memory", "No batch size ran.")
        return
    sizes = np.linspace(1, 1.1 * max(_size(record, burst) for burst in record.bursts), 40)
    predicted = [(record.predict(round(size)) or 0) / 1e6 for size in sizes]
    axes.plot(sizes, predicted, ":", color=canvas.GREEN, label="predicted")
    axes.scatter(*zip(*measured, strict=True), color=canvas.GREEN, zorder=3, label="measured")
    limit = record.max_memory / 1e6
    failed = [_size(record, burst) for burst in record.bursts if burst.status == "out_of_memory"]
    if failed:
        axes.scatter(
            failed,
            [limit] * len(failed),
            color=canvas.RED,
            marker="x",
            zorder=3,
            label="did not fit",
        )
    if limit < 3 * max(peak for _, peak in measured):
        axes.axhline(limit, color=canvas.RED, linestyle="--", linewidth=1, label="memory limit")
    canvas.style(axes, "Peak memory (MB)", "batch size")
    axes.set(xlim=(0, None), ylim=(0, 1.1 * axes.get_ylim()[1]))
    canvas.legend(axes, "lower right")


def frame(record: Capacity) -> pd.DataFrame:
    layers = record.footprint.activations if record.footprint else {}
    parts = [(name, None, size) for name, size in record.breakdown.items() if name != "activations"]
    activations = [("activations", name, size) for name, size in layers.items()]
    return pd.DataFrame([*parts, *activations], columns=["part", "layer", "bytes"])


def quiz(record: Capacity) -> list[QuizItem]:
    spans = {"under 100": (0, 99), "100 to 999": (100, 999), "1,000 or more": (1000, inf)}
    size = record.max_batch_size
    question = f"How large a batch fits in {wording.size(record.max_memory)}?"
    return [which_range(question, spans, (size, size) if size else None)]


VIEW = answer_view(section, figure, frame, quiz)
