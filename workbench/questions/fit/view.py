"""What a real training learnt, and what its checkpoints cost."""

from collections.abc import Iterator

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


def section(record: Training) -> Section:
    sentence = record.message
    picture = ""
    tables = []
    if record.epochs:
        sentence = f"{sentence} {_last_epoch(record)}".strip()
        picture = "The loss and the first metric for each epoch. The table has the numbers."
        table = frame(record)
        rows = [
            (str(epoch + 1), *("–" if pd.isna(value) else f"{value:.4g}" for value in values))
            for epoch, *values in table.itertuples(index=False)
        ]
        tables = [Table("Each epoch", ("Epoch", *table.columns[1:]), rows, folded=True)]
    notes = list(_notes(record))
    return Section("Training", sentence, picture, tables=tables, notes=notes, method=_METHOD)


def _last_epoch(record: Training) -> str:
    last = ", ".join(
        f"{name} not finite" if values[-1] is None else f"{name} {values[-1]:.4g}"
        for name, values in list(record.history.items())[:4]
        if values
    )
    sentence = f"After {wording.counted(len(record.epochs), 'epoch')}: {last}."
    if record.stopped_early:
        return f"{sentence} A callback stopped it."
    return f"{sentence} It diverged." if record.diverged else sentence


def _notes(record: Training) -> Iterator[str]:
    if record.resumed_at:
        epoch, step = record.resumed_at
        yield (
            f"It resumed from a checkpoint in epoch {epoch + 1}, after"
            f" {wording.counted(step, 'step')}."
        )
    if cost := record.checkpoints:
        share = cost.count * cost.seconds / max(record.seconds, 1e-9)
        yield (
            f"It wrote {wording.counted(cost.count, 'checkpoint')} of {wording.size(cost.size)},"
            f" each in {wording.milliseconds(cost.seconds)}: {share:.1%} of the"
            f" {record.seconds:.0f} s in all."
        )
    if record.staleness is not None:
        yield wording.staleness(record.staleness)
    if record.bytes_per_step:
        yield f"The workers sent {wording.size(record.bytes_per_step)} in a step."
    if record.emulated:
        yield "The replicas shared one machine's cores (emulated)."


def figure(record: Training) -> Figure:
    names = [name for name in record.history if not name.startswith("val_")]
    names.sort(key=lambda name: name != "loss")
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
        if record.history.get(key):
            values = _by_epoch(record, record.history[key]).dropna()
            axes.plot(values.index + 1, values, color=colour, marker="o", markersize=4, label=label)
    canvas.style(axes, canvas.printable(name), "epoch")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    canvas.legend(axes)


def _by_epoch(record: Training, values: list[float | None]) -> "pd.Series[float]":
    """Return the values by the numbers of their epochs.

    Fewer values than epochs are spread evenly, as validation_freq gives them.
    """
    every = max(1, len(record.epochs) // len(values))
    epochs = record.epochs[every - 1 :: every]
    return pd.Series(dict(zip(epochs, values, strict=False)), dtype=float)


def frame(record: Training) -> pd.DataFrame:
    table = pd.DataFrame({"epoch": record.epochs})
    for name, values in record.history.items():
        if values and name != "epoch":
            table[name] = table["epoch"].map(_by_epoch(record, values))
    # The epochs before a resumed checkpoint have no time.
    seconds = dict(zip(record.epochs[::-1], record.epoch_seconds[::-1], strict=False))
    return table.assign(seconds=table["epoch"].map(seconds))


VIEW = answer_view(section, figure, frame)
