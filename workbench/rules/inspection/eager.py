"""A step that runs op by op in Python, and not as a graph."""

from collections.abc import Iterator

import tensorflow as tf

from workbench.capture.origins import definition, line_of
from workbench.protocol.remedies import TimedKnobs
from workbench.protocol.rules import Hypothesis, hypothesis, in_brackets
from workbench.questions.diagnose.worker.inspection import ModelSettings
from workbench.results.finding_kinds import FindingKind
from workbench.worker.source_lines import calls_of, compile_line

EAGER = FindingKind("eager", "a step that runs op by op", "warning")


@ModelSettings.rule(order=10)
def eager(settings: ModelSettings) -> Iterator[Hypothesis]:
    model = settings.setup.model
    workload = settings.setup.workload
    loop_cores = [] if workload.capabilities.has_fit else model.step.cores
    uncovered = [core for core in loop_cores if core.is_eager]
    name = model.name
    if uncovered:
        if not model.run_eagerly:
            return
        name = uncovered[0].name
        where = definition(uncovered[0].function) or line_of(workload.origins.fit)
        # Statements that are in no function are named by a phrase.
        phrase = name if " " in name else f"`{name}`"
        cause = f"No tf.function covers {phrase}{in_brackets(where)}, so"
    elif tf.config.functions_run_eagerly():
        where = next(iter(calls_of(workload.origins, "run_functions_eagerly")), None)
        cause = f"With run_functions_eagerly(True){in_brackets(where)},"
    elif model.run_eagerly:
        where = compile_line(workload.origins)
        cause = f"With run_eagerly=True{in_brackets(where)},"
    else:
        return
    message = f"{cause} each step runs op by op in Python."
    remedy = TimedKnobs([{"eager": False}], of_job=True)
    yield hypothesis(EAGER, name, where, message, remedy, outweighs_step=True)
