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
_DIFFERS = 1.2


def section(record: Estimate) -> Section:
    if not (job := record.job):
        return Section("Estimate", record.message)
    epochs, part = job.epochs or 1, job_parts.largest(job)
    spread = " to ".join(map(wording.duration, job.interval))
    besides = f", without {wording.names(job.left_out)}" if job.left_out else ""
    words = [
        record.message,
        (
            f"{wording.counted(epochs, 'epoch')} would take {wording.job_length(job)}"
            f" ({spread}){besides}."
        ),
        f"The largest part is {job_parts.LABELS[part]}, with {job.parts[part] / job.total:.0%}.",
    ]
    if epochs > 1 and job.first_epoch > _DIFFERS * job.later_epoch:
        first, later = map(wording.duration, (job.first_epoch, job.later_epoch))
        words.append(f"The first epoch takes {first}, and each later one {later}.")
    sentence, tables = " ".join(filter(None, words)), [job_parts.table(job)]
    return Section(
        "Estimate", sentence, _PICTURE, tables=tables, notes=job_parts.notes(job), method=_METHOD
    )


def figure(record: Estimate) -> Figure:
    drawn, axes = canvas.picture(2.1, "ab")
    if not (job := record.job):
        canvas.empty_plot(axes["a"], "The job", "Not measured.")
        canvas.empty_plot(axes["b"], "An epoch", "Not measured.")
        return drawn
    job_parts.draw(axes["a"], job)
    (unit, length), times = wording.time_unit(job.first_epoch), (job.first_epoch, job.later_epoch)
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
