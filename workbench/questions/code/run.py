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
    """`trial` is the latest of this Config, if there is one. Unless it trained, a step is tried.

    Calls that follow each other at once can share the dry runs of the original in `known`.
    """
    context = _patient_context(options, on_progress, (trial and trial.startup) or 0)

    def written() -> Patch:
        remark = ""
        if trial and trial.status == "failed":
            message = f"Its trial failed. {trial.message} If that is mended, compare it again."
            raise RunFailed(
                Failure(
                    "failed",
                    message,
                    details=trial.details,
                    is_internal_error=trial.is_internal_error,
                )
            )
        if trial and trial.status in {"out_of_memory", "timeout"}:
            context.warnings.append(
                remark := f"The trial of this setting did not finish. {trial.message}"
            )
        context.report_progress("writing the code", 0.1)
        return context.ask(WriteCode(not (trial and trial.throughput), remark))

    return _checked(context, written, lambda: LastCheck(context, [] if known is None else known))


def checked_remedy(options: RunOptions, on_progress: OnProgress, patch: Patch) -> Code:
    """Give the last check to a patch that is meant to change what is learnt, and that no Config stands for."""
    context = _patient_context(options, on_progress, 0)
    return _checked(context, lambda: patch, lambda: LastCheck(context, [], is_remedy=True))


def _patient_context(options: RunOptions, on_progress: OnProgress, startup: float) -> RunContext:
    """A dry run says nothing until its end, and may have to prepare all the data first."""
    preparing = options.workload.seconds_to_training + startup
    return RunContext(
        options.with_limits(timeout=TIMEOUT + 3 * preparing, max_memory=None), on_progress
    )


def _checked(
    context: RunContext, write: Callable[[], Patch], last_check: Callable[[], LastCheck]
) -> Code:
    text, refusal = "", ""
    with context.running():
        patch = write()
        if patch.changes_something:
            context.done = 0.3
            outcome = last_check().of(patch)
            if not outcome.passed:
                refusal = outcome.text
                raise RunFailed(
                    Failure("failed", f"The patch was run and is withheld, since {refusal}.")
                )
            patch = Patch.joined(Patch(f"# {' '.join(outcome.text.split())}\n"), patch)
        text = patch
    return Code(**context.answer(), text=text, refusal=refusal)
