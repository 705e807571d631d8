"""Time the stages of the data, and run the rules in `rules/inspection/`."""

import time
from dataclasses import dataclass

from workbench.capture.origins import line_of, position
from workbench.capture.stages import Stage, batch_stages
from workbench.compat.image_flows import flow_of
from workbench.protocol.job import Job
from workbench.protocol.rules import Evidence, in_brackets
from workbench.questions.diagnose.calls import InspectData, Inspection, StageCost
from workbench.questions.diagnose.worker.flow_costs import flow_costs
from workbench.questions.diagnose.worker.stage_costs import StageCosts
from workbench.results.context import Located
from workbench.results.step_times import LayerTime, StageTime
from workbench.worker.feed import data_source
from workbench.worker.setup import Setup
from workbench.worker.source_lines import compile_line

_SOURCE_SECONDS = 0.3


@dataclass(frozen=True)
class ModelSettings(Evidence):
    """The restored workload, for rules about settings of the model that cost time."""

    folder = "inspection"

    setup: Setup
    xla: bool  # whether the step is compiled by XLA


class DataSettings(ModelSettings):
    """The same, for rules about faults of the data. Their findings are listed last."""


def phrase_for(stage: Stage) -> str:
    """Return a phrase such as "map `load` (train.py:19)"."""
    return stage.name + in_brackets(stage.location)


@InspectData.handler
def inspect_data(job: Job[Inspection], call: InspectData) -> Inspection:
    setup = Setup(job.workload, job.config).apply()
    origins = job.workload.origins
    compiled = position(compile_line(origins))
    model = LayerTime(name=setup.model.name, type="model", forward=None, backward=None, **compiled)
    of_data = list(DataSettings(setup, call.xla).hypotheses())
    if setup.pipeline:
        costs = StageCosts(setup.pipeline, call.split.step).costs
    else:
        costs = [_source_cost(setup, call.split.input_alone or call.split.input)]
        if flow_of(setup.arguments["x"]):
            costs = flow_costs(setup, costs[0])
    of_model = list(ModelSettings(setup, call.xla).hypotheses())
    x = (setup.own_validation or {}).get("x")
    sites = [stage.site for stage in batch_stages(x)] if isinstance(x, Stage) else []
    validation = Located(**position(line_of(*sites, origins.fit)))
    return Inspection(model, costs, of_data, of_model, validation)


def _source_cost(setup: Setup, seconds: float) -> StageCost:
    """Return the cost of data that is no tf.data pipeline, and so has one stage."""
    name, kind, where = data_source(setup.arguments["x"], setup.workload.origins)
    batches = iter(setup.quick_batches())
    cpu_start = time.process_time()
    start = time.perf_counter()
    for _ in batches:
        if time.perf_counter() - start >= _SOURCE_SECONDS:
            break
    busy = (time.process_time() - cpu_start) / (time.perf_counter() - start)
    stage = StageTime(name=name, kind=kind, seconds=seconds, **position(where))
    return StageCost(stage, python=kind != "arrays", busy=busy)
