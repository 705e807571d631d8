"""The causes that lie beyond the step's own parts: validation, callbacks, and settings that waste work."""

from typing import Any

from workbench.config import Config
from workbench.measure.whole_job import larger_validation_batch
from workbench.questions.diagnose.causes import Cause
from workbench.results.context import Located, location_of
from workbench.results.finding import Finding, Severity
from workbench.results.job_time import JobTime

_MATTERS, _SEVERE = 0.3, 0.5  # shares of the job without its start-up
_FIXES: dict[str, dict[str, Any]] = {
    "eager": {"eager": False},
    "frozen_recomputed": {"precompute": True},
    "padding": {"trim_padding": True},
}


def job_causes(
    job: JobTime | None, waste: list[Finding], effective: Config, fit: Located
) -> list[Cause]:
    causes = []
    for finding in waste:
        fixes = [_FIXES[finding.kind]] if finding.kind in _FIXES else []
        if finding.kind == "padding" and effective.xla:  # which would compile for each length
            fixes = [fixes[0] | {"xla": False}]
        causes.append(Cause(finding, fixes, of_job=True))
    return [*(_of_parts(job, effective, fit) if job else []), *causes]


def _of_parts(job: JobTime, effective: Config, fit: Located) -> list[Cause]:
    whole, causes = "the job" if job.epochs else "an epoch", []

    def severity(seconds: float) -> Severity | None:
        share = seconds / (job.total - job.startup)
        return "warning" if share >= _SEVERE else "info" if share >= _MATTERS else None

    # Without the tracing in the first validation, which no setting of the validation saves.
    later = job.later_epoch - (job.training + job.callbacks) / (job.epochs or 1)
    if level := severity(min(job.validation, later * (job.epochs or 1))):
        size, larger = effective.validation_batch_size, larger_validation_batch(effective)
        message = (
            f"Validation takes {job.validation / job.total:.0%} of"
            f" {whole}{f', in batches of {size}' if size else ''}."
        )
        change = "" if larger else "validation_freq=5  # in fit: validate after every fifth epoch"
        where = location_of(fit)
        finding = Finding(
            kind="validation_bound",
            severity=level,
            name="validation",
            message=message,
            change=change,
            **where,
        )
        causes.append(
            Cause(finding, [{"validation_batch_size": larger}] if larger else [], of_job=True)
        )
    for callback in job.by_callback:
        if level := severity(callback.seconds):
            is_ours = " " in callback.name
            named = callback.name.capitalize() if is_ours else f"The callback `{callback.name}`"
            when = "for each batch" if callback.in_batches else "at the end of each epoch"
            at = f" ({callback.place})" if callback.place else ""
            message = (
                f"{named}{at} takes {callback.seconds / job.total:.0%} of {whole}, with what it"
                f" does {when}."
            )
            rarely = (
                "in on_epoch_end, or only if batch % 100 == 0"
                if callback.in_batches
                else "only if epoch % 5 == 0"
            )
            change = (
                "verbose=2  # in fit: one line for each epoch"
                if is_ours
                else f"# Do it less often: {rarely}."
            )
            where = {"name": callback.name, **location_of(callback)}
            causes.append(
                Cause(
                    Finding(
                        kind="callback_bound",
                        severity=level,
                        message=message,
                        change=change,
                        **where,
                    )
                )
            )
    return causes
