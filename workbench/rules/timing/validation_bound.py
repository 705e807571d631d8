"""Validation that takes much of the job."""

from collections.abc import Iterator

from workbench.config.tuning import larger_validation_batch
from workbench.protocol.remedies import TimedKnobs
from workbench.protocol.rules import Hypothesis, hypothesis
from workbench.questions.diagnose.evidence import JobTimings
from workbench.results.finding_kinds import FindingKind

VALIDATION_BOUND = FindingKind("validation_bound", "slow validation")


@JobTimings.rule(order=10)
def validation_bound(timings: JobTimings) -> Iterator[Hypothesis]:
    job = timings.job
    # The first validation also traces its step, which no setting of the validation saves.
    without_tracing = job.later_epoch * (job.epochs or 1) - job.training - job.callbacks
    severity = timings.severity(min(job.validation, without_tracing))
    if not severity:
        return
    message = f"Validation takes {timings.share(job.validation)}"
    if timings.effective.validation_batch_size:
        message += f", in batches of {timings.effective.validation_batch_size}"
    larger = larger_validation_batch(timings.effective.to_dict())
    yield hypothesis(
        VALIDATION_BOUND,
        "validation",
        timings.validation,
        f"{message}.",
        TimedKnobs([{"validation_batch_size": larger}], of_job=True) if larger else None,
        change="" if larger else "validation_freq=5  # in fit: validate after every fifth epoch",
        severity=severity,
        outweighs_step=True,
    )
