"""The job's time by part, and the first epoch beside a later one."""

import pandas as pd
from matplotlib.figure import Figure

from workbench.questions.estimate.record import Estimate
from workbench.views import canvas, job_parts, wording
from workbench.views.quiz import QuizItem
from workbench.views.section import Section
from workbench.views.view import answer_view

_PICTURE = (
    "Bars of the time of each part of the job, and of the first epoch and a later one. The text has"
    " the numbers."
)
_METHOD = (
    "Steps, the validation and the callbacks were each timed for a moment, and scaled up to the"
    " epochs. The whole job was not run."
)
_DIFFERS = 1.2  # a first epoch that is so many times as long as a later one is mentioned


def section(record: Estimate) -> Section:
    job = record.job
    if not job:
        return Section("Estimate", record.message)
    epochs = job.epochs or 1
    spread = " to ".join(map(wording.duration, job.interval))
    besides = f", without {wording.names(job.left_out)}" if job.left_out else ""
    part = job_parts.largest(job)
    sentence = (
        f"{record.message} {wording.counted(epochs, 'epoch')} would take {wording.job_length(job)}"
        f" ({spread}){besides}. The largest part is {job_parts.LABELS[part]}, with"
        f" {job.parts[part] / job.total:.0%}."
    )
    if epochs > 1 and job.first_epoch > _DIFFERS * job.later_epoch:
        sentence += (
            f" The first epoch takes {wording.duration(job.first_epoch)}, and each later one"
            f" {wording.duration(job.later_epoch)}."
        )
    return Section(
        "Estimate",
        sentence.lstrip(),
        _PICTURE,
        tables=[job_parts.table(job)],
        notes=job_parts.notes(job),
        method=_METHOD,
    )


def figure(record: Estimate) -> Figure:
    drawn, axes = canvas.picture(2.1, "ab")
    job = record.job
    if not job:
        canvas.empty_plot(axes["a"], "The job", "Not measured.")
        canvas.empty_plot(axes["b"], "An epoch", "Not measured.")
        return drawn
    job_parts.draw(axes["a"], job)
    unit, length = wording.time_unit(job.first_epoch)
    times = (job.first_epoch, job.later_epoch)
    layers = [([seconds / length for seconds in times], canvas.SKY, "")]
    labels = ["the first", "each later one"]
    canvas.bars(
        axes["b"], f"An epoch ({unit})", labels, layers, list(map(wording.duration, times)), slots=4
    )
    return drawn


def frame(record: Estimate) -> pd.DataFrame:
    return pd.DataFrame(list(record.parts.items()), columns=["part", "seconds"])


def quiz(record: Estimate) -> list[QuizItem]:
    right = [job_parts.LABELS[job_parts.largest(record.job)]] if record.job else []
    return [
        QuizItem("Which part of the job takes longest?", list(job_parts.LABELS.values()), right)
    ]


VIEW = answer_view(section, figure, frame, quiz)
