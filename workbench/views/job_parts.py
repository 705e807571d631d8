"""The parts of a job in words, as a table and as bars."""

from matplotlib.axes import Axes

from workbench.results.job_time import JobTime
from workbench.views import canvas, wording
from workbench.views.section import Table

_PARTS = {
    "startup": ("start-up", canvas.GREY),
    "training": ("training", canvas.BLUE),
    "validation": ("validation", canvas.ORANGE),
    "callbacks": ("callbacks", canvas.PINK),
}
LABELS = {part: label for part, (label, _) in _PARTS.items()}


def largest(job: JobTime) -> str:
    """Return the longest part. The start-up counts only where the job's length is known."""
    parts = [part for part in job.parts if job.epochs or part != "startup"]
    return max(parts, key=job.parts.__getitem__)


def sentence(job: JobTime) -> str:
    part = largest(job)
    whole = "a first epoch"
    if job.epochs:
        whole = f"{job.subject}, which takes {wording.job_length(job)}"
    verb = "take" if part == "callbacks" else "takes"
    return f"{LABELS[part].capitalize()} {verb} {job.parts[part] / job.total:.0%} of {whole}."


def notes(job: JobTime) -> list[str]:
    found = [
        f"Left out: {wording.names([name])}, since {why}." for name, why in job.left_out.items()
    ]
    if job.is_upper_bound:
        found.append("EarlyStopping may end it sooner, so this is an upper bound.")
    return found


def table(job: JobTime, folded: bool = False) -> Table:
    parts = [(LABELS[part], seconds) for part, seconds in job.parts.items()]
    parts += [(f"of those, {callback.name}", callback.seconds) for callback in job.by_callback]
    rows = [
        (name, wording.duration(seconds), f"{seconds / job.total:.0%}")
        for name, seconds in parts
        if seconds
    ]
    return Table(f"The parts of {job.subject}", ("Part", "Time", "Share"), rows, folded=folded)


def draw(axes: Axes, job: JobTime, slots: int = 0) -> None:
    unit, length = wording.time_unit(max(job.parts.values()))
    labels, colours = zip(*_PARTS.values(), strict=True)
    shares = [f"{seconds / job.total:.0%}" if seconds else "none" for seconds in job.parts.values()]
    layers = [([seconds / length for seconds in job.parts.values()], colours, "")]
    subject = job.subject.capitalize() if job.epochs else "One epoch"
    canvas.bars(axes, f"{subject} ({unit})", labels, layers, shares, slots=slots)
