"""Split the time of a flow of `ImageDataGenerator` into decoding its files, and the rest."""

import ast
import time
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.capture.origins import Line, line_of, position
from workbench.compat import image_flows
from workbench.questions.diagnose.calls import StageCost
from workbench.results.step_times import StageTime
from workbench.worker.editing.source import At, Call
from workbench.worker.pipeline import spread
from workbench.worker.rewrites import flow_cache
from workbench.worker.setup import Setup

_MOST_FILES = 64
_SECONDS = 0.3


def flow_costs(setup: Setup, whole: StageCost) -> list[StageCost]:
    """Return the stages of a flow whose batches cost `whole`."""
    flow = image_flows.flow_of(setup.arguments["x"])
    name = whole.stage.name
    where = position(_made_at(setup, name))

    def cost(kind: str, share: float) -> StageCost:
        stage = StageTime(name=name, kind=kind, seconds=share * whole.seconds, **where)
        return replace(whole, stage=stage)

    if image_flows.is_cached(flow):
        return [cost("augmentation", 1)]
    if image_flows.is_customised(flow):
        return [whole]
    share = _decoding_share(flow)
    return [cost("decoding", share), cost("augmentation", 1 - share)]


def _decoding_share(flow: Any) -> float:
    decoded = flow_cache.decoding_only(flow, _MOST_FILES)
    augmented = image_flows.on_files(flow, decoded.filepaths)
    shares = [
        _seconds(decoded, row) / _seconds(augmented, row)
        for row in spread.within(iter(range(decoded.n)), _SECONDS, least=3)
    ]
    return min(1.0, float(np.median(shares)))


def _seconds(flow: Any, row: int) -> float:
    started = time.perf_counter()
    image_flows.batch_of(flow, np.array([row]))
    return time.perf_counter() - started


def _made_at(setup: Setup, method: str) -> Line | None:
    """Return the line of the call that makes the training's flow, or else that of `fit`."""
    program = setup.new_program()
    data = program.fit.argument("x", 0)
    made = program.definitions.trail(At(program.fit.source, data)).end if data else None
    calls = list(program.calls_of(method))
    if made and isinstance(made.node, ast.Call) and Call(made.source, made.node) in calls:
        calls = [Call(made.source, made.node)]
    if len(calls) == 1:
        return calls[0].source.file, calls[0].node.lineno
    return line_of(setup.workload.origins.fit)
