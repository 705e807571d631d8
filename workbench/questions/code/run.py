"""Which lines apply a Config?"""

import functools
from collections.abc import Callable

from workbench.config import Config
from workbench.measure.arguments import TIMEOUT, read_options
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext
from workbench.measure.options import OnProgress, RunOptions, Task, WorkloadInfo
from workbench.protocol.messages import Failure
from workbench.protocol.patch import Patch
from workbench.questions.code.calls import WriteCode
from workbench.questions.code.last_check import LastCheck, Originals
from workbench.questions.code.record import Code
from workbench.results.trial import Trial

OriginalRuns = list[Originals]


def code_task(workload: WorkloadInfo, config: Config, trial: Trial | None = None) -> Task[Code]:
    return Task(read_options(workload, config), functools.partial(code, trial=trial))


def code(
    options: RunOptions,
    on_progress: OnProgress,
    trial: Trial | None,
    known: OriginalRuns | None = None,
) -> Code:
    """Write the patch for the Config, and give it the last check.

    `trial` is the latest of this Config, if there is one. Unless it trained, a step is tried.
    Calls that follow each other at once can share the dry runs of the original in `known`.
    """
    startup = trial.startup if trial else None
    context = _patient_context(options, on_progress, startup or 0)
    if known is None:
        known = []
    return _checked(context, lambda: _written(context, trial), known, is_remedy=False)


def checked_remedy(options: RunOptions, on_progress: OnProgress, patch: Patch) -> Code:
    """Give the last check to a patch that no Config stands for, and that is to change learning."""
    context = _patient_context(options, on_progress, 0)
    return _checked(context, lambda: patch, [], is_remedy=True)


def _patient_context(options: RunOptions, on_progress: OnProgress, startup: float) -> RunContext:
    """Return a context that waits for dry runs, which are silent and may prepare all the data."""
    preparing = options.workload.seconds_to_training + startup
    patient = options.with_limits(timeout=TIMEOUT + 3 * preparing, max_memory=None)
    return RunContext(patient, on_progress)


def _written(context: RunContext, trial: Trial | None) -> Patch:
    if trial and trial.status == "failed":
        message = f"Its trial failed. {trial.message} If that is mended, compare it again."
        failure = Failure(
            "failed", message, details=trial.details, is_internal_error=trial.is_internal_error
        )
        raise RunFailed(failure)
    remark = ""
    if trial and trial.status in {"out_of_memory", "timeout"}:
        remark = f"The trial of this setting did not finish. {trial.message}"
        context.warnings.append(remark)
    context.report_progress("writing the code", 0.1)
    has_trained = trial and trial.throughput
    return context.ask(WriteCode(takes_step=not has_trained, remark=remark))


def _checked(
    context: RunContext, write: Callable[[], Patch], known: OriginalRuns, is_remedy: bool
) -> Code:
    text = ""
    refusal = ""
    with context.running():
        patch = write()
        if patch.changes_something:
            context.done = 0.3
            check = LastCheck(context, known, is_remedy).of(patch)
            if not check.passed:
                refusal = check.text
                message = f"The patch was run and is withheld, since {refusal}."
                raise RunFailed(Failure("failed", message))
            patch = patch.with_remarks(check.text)
        text = patch
    return Code(**context.answer(), text=text, refusal=refusal)
