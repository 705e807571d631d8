"""The parts of a script in words, as a table and as a picture."""

from dataclasses import replace

from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from workbench.errors import place_text
from workbench.results.script_time import Part, PartKind, ScriptTime
from workbench.views import canvas, wording
from workbench.views.section import Table

METHOD = (
    "The script ran from its first line to its last, without changing any file. Calls of Keras were"
    " timed by the clock, and the lines between them by sampling. Long trainings and loops ran for"
    " a while, and the rest was computed from their later rounds. The imports were timed in a new"
    " Python."
)
_KINDS: dict[PartKind, tuple[str, str]] = {
    "imports": ("imports", canvas.GREY),
    "python": ("Python", canvas.ORANGE),
    "fit": ("training", canvas.BLUE),
    "loop": ("training", canvas.BLUE),
    "evaluate": ("evaluating", canvas.GREEN),
    "predict": ("predicting", canvas.PINK),
    "save": ("saving", canvas.RED),
}
LABELS = {kind: label for kind, (label, _) in _KINDS.items()}
WITHOUT_A_STOP = " without an early stop"  # follows the name, where the total is an upper bound
_MOST_BARS = 12
_LONGEST_TEXT = 44


def length(script: ScriptTime) -> str:
    """Return the total as in "about 45 s"."""
    return f"{'at least' if script.left_out else 'about'} {wording.duration(script.total)}"


def sentence(script: ScriptTime) -> str:
    low, high = map(wording.duration, script.interval)
    name = script.name if len(script.parts) > 1 else wording.capitalized(script.name)
    words = f"{name} takes {length(script)} ({low} to {high})."
    if script.left_out:
        words = f"{name} takes {length(script)}."
    elif script.may_stop_early:
        words = f"{name} takes {low} to {high}, depending on when it stops early."
    own = [part for part in script.parts if part.file and part.kind != "imports"]
    if len(script.parts) < 2 or not own:
        return words
    largest = max(own, key=lambda part: part.seconds)
    calls = f", in {_calls(largest)}" if largest.calls > 1 else ""
    share = script.share(largest.seconds)
    return f"{words} Its longest line is {_what(largest)} at {largest.place}: {share:.0%}{calls}."


def _what(part: Part) -> str:
    return part.method or ("a training loop" if part.kind == "loop" else LABELS[part.kind])


def _calls(part: Part) -> str:
    return wording.counted(part.calls, "call" if part.method else "round")


def _line(part: Part) -> str:
    return place_text(part.file, part.line) if part.file else ""


def notes(script: ScriptTime) -> list[str]:
    found = [f"Left out: {what}, since {why}." for what, why in script.left_out.items()]
    scaled = script.share(sum(part.scaled for part in script.parts))
    if scaled >= 0.005 and len(script.parts) > 1:
        found.append(f"{scaled:.0%} of the time was not run, but computed from shorter runs.")
    return found


def table(script: ScriptTime, folded: bool = False) -> Table:
    rows = []
    for part in script.parts:
        text = part.text
        if len(text) > _LONGEST_TEXT:
            text = f"{text[: _LONGEST_TEXT - 1]}…"
        calls = f"{part.calls:,}" if part.calls else "–"
        share = f"{script.share(part.seconds):.0%}"
        kind = part.method or part.kind
        line = f"{_line(part)}: {text}" if part.file else text
        rows.append((line, kind, calls, wording.duration(part.seconds), share))
    columns = ("Line", "Kind", "Calls", "Time", "Share")
    return Table("The script by line", columns, rows, folded=folded)


def _bars(script: ScriptTime) -> list[Part]:
    """Return the longest parts in their order, and the others as one at the end."""
    lines = [part for part in script.parts if part.file or part.kind != "python"]
    longest = sorted(lines, key=lambda part: -part.seconds)[: _MOST_BARS - 1]
    shown = [part for part in script.parts if part in longest]
    others = [part for part in script.parts if part not in longest]
    if others:
        seconds = sum(part.seconds for part in others)
        scaled = sum(part.scaled for part in others)
        shown.append(replace(_OTHER_LINES, seconds=seconds, scaled=scaled))
    return shown


_OTHER_LINES = Part(kind="python", seconds=0.0, text="other lines")


def height(script: ScriptTime) -> float:
    return 1.0 + 0.3 * len(_bars(script))


def draw(axes: Axes, script: ScriptTime) -> None:
    """Draw each line from where it first runs. The calls of a line in a loop make one bar."""
    unit, seconds_in_unit = wording.time_unit(script.total)
    end = (script.total or 1.0) / seconds_in_unit
    bars = _bars(script)
    start = 0.0
    for row, part in enumerate(bars):
        width = part.seconds / seconds_in_unit
        scaled = min(width, part.scaled / seconds_in_unit)
        _, colour = _KINDS[part.kind]
        axes.barh(row, max(width - scaled, end / 500), 0.66, left=start, color=colour)
        axes.barh(row, scaled, 0.66, left=start + width - scaled, color=colour, alpha=0.4)
        words = f"{wording.duration(part.seconds)}, {script.share(part.seconds):.0%}"
        if part.calls > 1:
            words += f", {_calls(part)}"
        canvas.write(axes, start + width + end / 100, row, words, "left")
        start += width
    canvas.style(axes, f"{canvas.printable(script.name)} from start to end ({unit})", grid="x")
    axes.set(xlim=(0, 1.36 * end), ylim=(len(bars) - 0.5, -0.5))
    ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(0, end)
    axes.set_xticks([tick for tick in ticks if tick <= 1.05 * end])
    labels = [f"{_what(part)}, {_line(part)}" if part.file else part.text for part in bars]
    canvas.label_rows(axes, range(len(bars)), labels)
    if any(part.scaled for part in bars):
        computed = Patch(color=canvas.GREY, alpha=0.4, label="paler: computed, not run")
        axes.legend(handles=[computed], fontsize=8, frameon=False, labelcolor=canvas.INK)


def draw_both(axes: Axes, before: ScriptTime, after: ScriptTime) -> None:
    """Draw a script and its patched version, each as one bar of its kinds of work."""
    unit, seconds_in_unit = wording.time_unit(before.total)
    layers = []
    for label, colour in dict(_KINDS.values()).items():
        values = [
            sum(part.seconds for part in script.parts if LABELS[part.kind] == label)
            / seconds_in_unit
            for script in (before, after)
        ]
        if any(values):
            layers.append((values, colour, label))
    totals = [wording.duration(script.total) for script in (before, after)]
    title = f"{canvas.printable(before.name)} ({unit})"
    canvas.bars(axes, title, [wording.BASELINE, "patched"], layers, totals)
    axes.legend(
        fontsize=8,
        frameon=False,
        labelcolor=canvas.INK,
        ncols=len(layers),
        loc="lower right",
        bbox_to_anchor=(1, 1),
    )
