"""A callback, or Keras's progress bar, that takes much of the job."""

from collections.abc import Iterator

from workbench.protocol.rules import Hypothesis, hypothesis
from workbench.questions.diagnose.evidence import JobTimings
from workbench.results.finding_kinds import FindingKind

CALLBACK_BOUND = FindingKind("callback_bound", "a slow callback")


@JobTimings.rule(order=20)
def callback_bound(timings: JobTimings) -> Iterator[Hypothesis]:
    for callback in timings.job.by_callback:
        severity = timings.severity(callback.seconds)
        if not severity:
            continue
        if callback.in_batches:
            when = "for each batch"
            change = "# Do it less often: in on_epoch_end, or only if batch % 100 == 0."
        else:
            when = "at the end of each epoch"
            change = "# Do it less often: only if epoch % 5 == 0."
        subject = f"The callback `{callback.name}`"
        if not callback.name.isidentifier():  # only the progress bar is not named by its class
            subject = callback.name.capitalize()
            change = "verbose=2  # in fit: one line for each epoch"
        if callback.place:
            subject += f" ({callback.place})"
        yield hypothesis(
            CALLBACK_BOUND,
            callback.name,
            callback,
            f"{subject} takes {timings.share(callback.seconds)}, with what it does {when}.",
            change=change,
            severity=severity,
            outweighs_step=True,
        )
