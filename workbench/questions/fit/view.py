"""What a real training learnt, and what its checkpoints cost."""

import math

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from workbench.questions.fit.record import Training
from workbench.views import canvas, wording
from workbench.views.section import Section, Table
from workbench.views.view import answer_view

_METHOD = (
    "The model trained in workers, with your callbacks and validation. Seconds are without"
    " validation."
)


def _value(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}"


def section(record: Training) -> Section:
    sentences = [record.message] if record.message else []
    notes = []
    if record.epochs:
        last = ", ".join(
            f"{name} {_value(values[-1])}"
            for name, values in list(record.history.items())[:4]
            if values
        )
        stopped = (
            " A callback stopped it."
            if record.stopped_early
            else " It diverged."
            if record.diverged
            else ""
        )
        sentences.append(f"After {wording.counted(len(record.epochs), 'epoch')}: {last}.{stopped}")
    if record.resumed_at:
        epoch, step = record.resumed_at
        notes.append(
            f"It resumed from a checkpoint in epoch {epoch + 1}, after"
            f" {wording.counted(step, 'step')}."
        )
    if cost := record.checkpoints:
        share = cost.count * cost.seconds / max(record.seconds, 1e-9)
        notes.append(
            f"It wrote {wording.counted(cost.count, 'checkpoint')} of {wording.size(cost.size)},"
            f" each in {wording.milliseconds(cost.seconds)}: {share:.1%} of the"
            f" {record.seconds:.0f} s in all."
        )
    notes += [wording.staleness(record.staleness)] if record.staleness is not None else []
    notes += (
        [f"The workers sent {wording.size(record.bytes_per_step)} in a step."]
        if record.bytes_per_step
        else []
    )
    notes += ["The replicas shared one machine's cores (emulated)."] if record.emulated else []
    table = frame(record)
    rows = [
        (str(epoch + 1), *("–" if pd.isna(v) else f"{v:.4g}" for v in rest))
        for epoch, *rest in table.itertuples(index=False)
    ]
    tables = [Table("Each epoch", ("Epoch", *table.columns[1:]), rows, folded=True)] if rows else []
    picture = (
        "The loss and the first metric for each epoch. The table has the numbers." if rows else ""
    )
    return Section(
        "Training", " ".join(sentences), picture, tables=tables, notes=notes, method=_METHOD
    )


def figure(record: Training) -> Figure:
    names = sorted(
        (name for name in record.history if not name.startswith("val_")),
        key=lambda name: name != "loss",
    )
    drawn, axes = canvas.picture(2.6, "ab" if len(names) > 1 else "a")
    for each, name in zip(axes.values(), names, strict=False):
        _curves(each, record, name)
    if not names:
        canvas.empty_plot(axes["a"], "", "No epoch was finished.")
    return drawn


def _curves(axes: Axes, record: Training, name: str) -> None:
    for key, colour, label in (
        (name, canvas.BLUE, "training"),
        (f"val_{name}", canvas.ORANGE, "validation"),
    ):
        if values := _by_epoch(record, record.history.get(key, [])):
            points = [
                (epoch + 1, y)
                for epoch, y in zip(record.epochs, values, strict=True)
                if not math.isnan(y)
            ]
            epochs, finite = [x for x, _ in points], [y for _, y in points]
            axes.plot(epochs, finite, color=colour, marker="o", markersize=4, label=label)
    canvas.style(axes, canvas.printable(name), "epoch")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    canvas.legend(axes)


def _by_epoch(record: Training, values: list[float | None]) -> list[float]:
    """One value or NaN for each epoch.

    Fewer values than epochs are spread evenly, as validation_freq gives them.
    """
    every = max(1, len(record.epochs) // max(1, len(values)))
    spread = {
        every * (place + 1) - 1: value for place, value in enumerate(values) if value is not None
    }
    return [spread.get(place, math.nan) for place in range(len(record.epochs))] if values else []


def frame(record: Training) -> pd.DataFrame:
    columns = {
        name: _by_epoch(record, values)
        for name, values in record.history.items()
        if values and name != "epoch"
    }
    seconds = [*[math.nan] * len(record.epochs), *record.epoch_seconds][len(record.epoch_seconds) :]
    return pd.DataFrame({"epoch": record.epochs, **columns, "seconds": seconds})


VIEW = answer_view(section, figure, frame)
