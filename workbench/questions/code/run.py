"""Which lines apply a Config?"""

from workbench.config import Config
from workbench.measure.arguments import checked, read_options
from workbench.measure.context import RunContext
from workbench.measure.options import OnProgress, RunOptions, Task, WorkloadInfo
from workbench.questions.code.calls import WriteCode
from workbench.questions.code.record import Code


def code_task(workload: WorkloadInfo, config: Config) -> Task[Code]:
    return Task(read_options(workload, checked(workload, config)), code)


def code(options: RunOptions, on_progress: OnProgress) -> Code:
    context, text = RunContext(options, on_progress), ""
    with context.running():
        context.report_progress("writing the code", 0.3)
        text = context.ask(WriteCode())
    return Code(**context.answer(), text=text)
