"""Which lines apply a Config?"""

import functools

from workbench.config import Config
from workbench.measure.arguments import read_options
from workbench.measure.client import RunFailed
from workbench.measure.context import RunContext
from workbench.measure.options import OnProgress, RunOptions, Task, WorkloadInfo
from workbench.protocol.messages import Failure
from workbench.questions.code.calls import WriteCode
from workbench.questions.code.record import Code
from workbench.results.trial import Trial


def code_task(workload: WorkloadInfo, config: Config, trial: Trial | None = None) -> Task[Code]:
    return Task(read_options(workload, config), functools.partial(code, trial=trial))


def code(options: RunOptions, on_progress: OnProgress, trial: Trial | None) -> Code:
    """`trial` is the latest of this Config, if there is one. Unless it trained, a step is tried."""
    context, text, remark = RunContext(options, on_progress), "", ""
    with context.running():
        if trial and trial.status == "failed":
            message = f"Its trial failed. {trial.message} If that is mended, compare it again."
            raise RunFailed(Failure("failed", message, details=trial.details))
        if trial and trial.status in {"out_of_memory", "timeout"}:
            context.warnings.append(remark := f"The trial of this setting did not finish. {trial.message}")
        context.report_progress("writing the code", 0.3)
        text = context.ask(WriteCode(not (trial and trial.throughput), remark))
    return Code(**context.answer(), text=text)
