"""The `cache` knob.

`pipeline/caching.py` finds the place in a pipeline where a cache freezes nothing, and fills.
`rewrites/flow_cache.py` has the cache for a flow of `ImageDataGenerator`.
"""

from typing import Any

import keras
import psutil

from workbench.capture.building import build
from workbench.capture.generators import GeneratorCall
from workbench.capture.stages import Stage, without
from workbench.compat import image_flows
from workbench.compat.image_flows import flow_of
from workbench.compat.interfaces import ModelLike
from workbench.runner import memory
from workbench.worker.declined import Declined
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import OWN_BATCHES, Arguments, DataKnob, Phase, Values
from workbench.worker.pipeline.caching import with_cache
from workbench.worker.restored import Restored
from workbench.worker.rewrites import flow_cache, proof


class Cache(DataKnob):
    names = ("cache",)
    phase = Phase.CACHE

    def __init__(self) -> None:
        self._flows: dict[str, Any] = {}  # those that it has cached, by their argument of `fit`

    def read(self, model: ModelLike, arguments: Arguments) -> Values:
        x = arguments["x"]
        if isinstance(x, Stage):
            return {"cache": any(stage.kind == "cache" for stage in x.walk())}
        return {"cache": image_flows.is_cached(x) if flow_of(x) else None}

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        x = arguments["x"]
        if isinstance(x, Stage):
            return None
        if flow_of(x):
            return flow_cache.obstacle(x)
        if not isinstance(x, keras.utils.PyDataset | GeneratorCall):
            return "arrays are in memory already"
        if flow_cache.wraps_a_flow(x):
            return flow_cache.WRAPPED
        if isinstance(x, GeneratorCall):
            return OWN_BATCHES
        return "a PyDataset may give other batches in each epoch"

    def change_pipeline(self, pipeline: Stage, value: bool, target: Restored) -> Stage:
        if not value:
            return without(pipeline, "cache")
        head = pipeline.chain()[0]
        # `check` turns a flow into a pipeline, to hold a part of it out.
        if head.kind == "opaque" and (flow := image_flows.flow_behind(build(head))):
            if not flow_cache.obstacle(flow):
                self._cache_flows(flow, target)
            return pipeline
        cached = with_cache(pipeline, target.script, target.readback)
        is_ignored = self.name in target.readback.ignored
        if is_ignored and head.kind == "generator" and flow_cache.wraps_a_flow(head.function):
            raise Declined(flow_cache.WRAPPED)
        return cached

    def change_other_data(self, value: bool, target: Restored) -> None:
        x = target.arguments["x"]
        if value == image_flows.is_cached(x):
            return
        if not value:
            raise Declined("your own code caches the flow's images; remove that call")
        script = target.script
        steps = (script.steps_per_epoch or 0) * (script.epochs or 0)
        if 0 < steps < len(x):
            raise Declined(
                f"the whole training reads {steps:,} of the {len(x):,} batches, so a cache would"
                " only grow"
            )
        self._cache_flows(x, target)

    def _cache_flows(self, training: Any, target: Restored) -> None:
        flows = {"x": training}
        validation = (target.own_validation or {}).get("x")
        is_plain = flow_of(validation) and not image_flows.is_cached(validation)
        if is_plain and not flow_cache.obstacle(validation):
            flows["validation_data"] = validation
        size = proof.once(
            target.workload, self.name, lambda: sum(map(flow_cache.proven_bytes, flows.values()))
        )
        if not memory.holds(size + psutil.Process().memory_info().rss):
            raise Declined(
                f"the decoded images would take {size / 1e9:,.1f} GB, too much for this machine's"
                " memory"
            )
        for flow in flows.values():
            flow_cache.cache(flow)
        self._flows = flows

    def write(self, edits: Edits, target: Restored) -> None:
        if self._flows:
            flow_cache.write(edits.program, list(self._flows))
