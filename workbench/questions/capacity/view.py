"""What takes the memory, and the peak against the batch size."""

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
    own = record.footprint.batch_size if record.footprint else 0
    return (burst.effective.batch_size if burst.status == "ok" else burst.config.batch_size) or own


def _in_megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f}" if size >= 10**7 else f"{size / 1e6:.2g}"


def section(record: Capacity) -> Section:
    words, known = [record.message], record.footprint
    if known and (largest := record.max_batch_size):
        limit, peak = (
            wording.megabytes(record.max_memory),
            wording.megabytes(record.predict(largest) or 0),
        )
        words.append(f"The largest batch that ran within {limit} is {largest:,}, at {peak}.")
        if largest >= known.batch_size:
            words.append(f"Yours, {known.batch_size:,}, fits.")
        elif record.config:
            name = wording.setting_name(record.config)
            words.append(
                f"Yours, {known.batch_size:,}, does not fit, but {name} does, with the same"
                " effective batch."
            )
        elif record.status == "ok":
            words.append(f"Yours, {known.batch_size:,}, does not fit, and no way to keep it did.")
    tables = trial_table(
        trial_rows(record.reference, record.options, record.examined), "Ways to keep your batch"
    )
    if known:
        parts = [
            (name, f"{_in_megabytes(size)} MB") for name, size in record.breakdown.items() if size
        ]
        layers = sorted(known.activations.items(), key=lambda item: -item[1])[:_LISTED]
        parts += [(f"activations of {name}", f"{_in_megabytes(size)} MB") for name, size in layers]
        tables.append(
            Table(
                "What takes the memory",
                ("Part", f"At a batch of {known.batch_size:,}"),
                parts,
                folded=True,
            )
        )
    if record.bursts:
        rows = [
            (
                f"{_size(record, b):,}",
                wording.megabytes(b.peak) if b.peak else "–",
                b.status.replace("_", " "),
            )
            for b in record.bursts
        ]
        tables.append(
            Table("The bursts", ("Batch size", "Peak memory", "Status"), rows, folded=True)
        )
    return Section(
        "Capacity",
        " ".join(filter(None, words)),
        _PICTURE if known else "",
        tables=tables,
        method=_METHOD,
    )


def figure(record: Capacity) -> Figure:
    drawn, axes = canvas.picture(2.8, "ab")
    if known := record.footprint:
        parts = {name: size for name, size in record.breakdown.items() if size}
        predicted = " (predicted)" if known.batch_size > (record.max_batch_size or 0) else ""
        values, notes = (
            [size / 1e6 for size in parts.values()],
            [_in_megabytes(size) for size in parts.values()],
        )
        title = f"MB at a batch of {known.batch_size:,}{predicted}"
        canvas.bars(axes["a"], title, list(parts), [(values, canvas.GREEN, "")], notes, slots=6)
    else:
        canvas.empty_plot(axes["a"], "Memory", "Not measured.")
    _peaks(axes["b"], record)
    return drawn


def _peaks(axes: Axes, record: Capacity) -> None:
    measured = [(_size(record, burst), burst.peak / 1e6) for burst in record.bursts if burst.peak]
    if not measured:
        canvas.empty_plot(axes, "Peak memory", "No batch size ran.")
        return
    sizes = np.linspace(1, 1.1 * max(_size(record, burst) for burst in record.bursts), 40)
    predicted = [(record.predict(round(size)) or 0) / 1e6 for size in sizes]
    axes.plot(sizes, predicted, ":", color=canvas.GREEN, label="predicted")
    axes.scatter(*zip(*measured, strict=True), color=canvas.GREEN, zorder=3, label="measured")
    limit = record.max_memory / 1e6
    if failed := [
        _size(record, burst) for burst in record.bursts if burst.status == "out_of_memory"
    ]:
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
    size = (record.max_batch_size,) * 2 if record.max_batch_size else None
    return [
        which_range(f"How large a batch fits in {wording.size(record.max_memory)}?", spans, size)
    ]


VIEW = answer_view(section, figure, frame, quiz)
