"""The `processes` knob: run a map's Python function, or a PyDataset, in several processes."""

import ast
import dataclasses
import os
import sys
from dataclasses import dataclass
from typing import Any

import keras
import loky
import numpy as np
import tensorflow as tf

from workbench.capture.building import build, then
from workbench.capture.reading import argument, end_of
from workbench.capture.stages import Stage, linked
from workbench.worker.editing.model import Edits
from workbench.worker.editing.pipeline import can_move
from workbench.worker.editing.program import Program
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase
from workbench.worker.pipeline import samples
from workbench.worker.restored import Restored
from workbench.worker.rewrites import batching, pooling, proof

_NAME = "processes"
_SAMPLE = 8
_FRESH_SEEDS = "Each process draws from a fresh seed, so a seed of yours no longer repeats what the data draws."


@dataclass(frozen=True)
class _Plan:
    text: str  # with {count}
    function: str  # the user's name for the Python function
    pool: str  # these are names that the text defines
    in_pool: str
    batch_map: str | None  # if the map is replaced by one for whole batches
    is_random: bool = False


class Processes(KnobHandler):
    names, phase = (_NAME,), Phase.ORDER

    def read(self, model: Any, arguments: Arguments) -> dict[str, Any]:
        x = arguments.get("x")
        return {_NAME: x.workers} if isinstance(x, keras.utils.PyDataset) and x.use_multiprocessing else {}

    def obstacle(self, model: Any, arguments: Arguments) -> str | None:
        x = arguments["x"]
        has_python = isinstance(x, keras.utils.PyDataset) or (isinstance(x, Stage) and _python_map(x))
        return None if has_python else "the data has no Python map, and is no PyDataset"

    def apply(self, target: Restored) -> None:
        self._plan: _Plan | None = None
        if not (count := target.config.processes):
            return
        x = target.arguments["x"]
        if reason := self.obstacle(target.model, target.arguments):
            target.readback.ignored[_NAME] = reason
        elif isinstance(x, Stage):
            stages = [stage.kind for stage in x.chain() if stage.kind != "prefetch"]
            self._plan = proof.proven(target, _NAME, lambda: _proven_plan(x, target), stages)
            if self._plan:
                self._stage = _python_map(x)
                target.arguments["x"], _ = _pooled(x, self._plan, count)
                target.readback.notes += [_FRESH_SEEDS] if self._plan.is_random else []
        elif count == 1 or proof.proven(target, _NAME, lambda: _can_be_forked(x)):
            x.workers, x.use_multiprocessing = count, count > 1
            os.register_at_fork(after_in_child=np.random.seed)

    def read_back(self, target: Restored) -> dict[str, Any]:
        return {_NAME: target.config.processes} if self._plan else self.read(target.model, target.arguments)

    def write(self, edits: Edits, target: Restored) -> None:
        program, count, plan = edits.program, edits.config.processes, self._plan
        if plan is None:
            seeding = "os.register_at_fork(after_in_child=np.random.seed)  # or all processes draw the same numbers"
            program.before_fit(*program.localised(seeding))
            edits.set_on_data(target.arguments["x"], workers=count, use_multiprocessing=count != 1)
            return
        assert self._stage
        wrapped = [
            (source, given)
            for wrapper in pooling.WRAPPERS
            for source, call in program.calls_of(wrapper)
            if (given := argument(call, "func", 0)) and ast.unparse(given) == plan.function
        ]
        for source, given in wrapped if not plan.batch_map else ():
            source.replace(given, plan.in_pool)
        place = program.call(self._stage.site) if plan.batch_map else next(iter(wrapped), None)
        text = plan.text.replace("{count}", str(count)) + "\n"
        if place:
            place[0].insert_before(
                place[0].statements_around(end_of(place[1]))[0], program.localised(text, {}, place[0])
            )
        else:
            program.before_fit(*program.localised(text))
            program.by_hand(f"move the definitions below before your pipeline, whose map must call {plan.in_pool}")
        program.remarks += [_FRESH_SEEDS] if plan.is_random else []


def _python_map(pipeline: Stage) -> Stage | None:
    return next((stage for stage in reversed(pipeline.chain()) if stage.kind == "map" and stage.calls_python), None)


def _pooled(pipeline: Stage, plan: _Plan, count: int) -> tuple[Stage, Any]:
    """The pipeline under the plan, and its pool."""
    stage = _python_map(pipeline)
    assert stage
    space = pooling.users_globals(stage)
    space |= {name: pooling.as_defined(space[name]) for name in space.keys() & {plan.function}}
    names = proof.run_code(plan.text.replace("{count}", str(count)), space | {"loky": loky})
    # Twice as many calls as processes, so that none waits for its next input.
    calls = {"num_parallel_calls": 2 * count, "force_synchronous": None, "use_unbounded_threadpool": True}
    if plan.batch_map:
        function = tf.autograph.experimental.do_not_convert(names[plan.batch_map])
        batched = Stage("map", stage.make, stage.changed(map_func=function, **calls).arguments, stage.operations)
        batch = batching.maps_before_batch(pipeline)[1]
        assert batch
        return batching.moved_behind(pipeline, batch, [stage], [batched]), names[plan.pool]
    function = pooling.replacing_python(stage.function, lambda _wrapper, _own, call, _: call(names[plan.in_pool]))
    changed = stage.changed(map_func=function, **calls)
    return linked([changed if part is stage else part for part in pipeline.chain()]), names[plan.pool]


def _proven_plan(pipeline: Stage, target: Restored) -> _Plan:
    stage, program = _python_map(pipeline), Program(target.workload.origins, has_labels=False)
    assert stage and stage.input
    call, supply = pooling.python_call(stage), samples.held(samples.without_waits(stage.input), _SAMPLE)
    if not (function := pooling.name_of(call.function, pooling.users_globals(stage))):
        raise proof.Unproven(f"the Python function of the {stage.name} has no global name; define it at the top level")
    stem, reseeding = function.rpartition(".")[2], pooling.reseeding(stage, call, supply)
    pool, work, in_pool, on_batch = map(
        program.unused_name, ("pool", f"{stem}_each", f"{stem}_in_pool", f"{stem}_batch")
    )
    maps, batch = batching.maps_before_batch(pipeline)
    is_last = batch and maps[:1] == [stage] and can_move(program, stage, batch)
    of_batches = pooling.batch_map(stage, call, on_batch, in_pool) if is_last else None

    options = ', env={"CUDA_VISIBLE_DEVICES": ""}' if target.workload.description.gpus else ""
    parts = [f"{pool} = loky.ProcessPoolExecutor({{count}}{options})\n"]
    result = f"{function}(*arrays)"
    if of_batches:
        many, each = isinstance(call.outputs, list | tuple), f"map({function}, *arrays)"
        result = f"[np.stack(parts) for parts in zip(*{each})]" if many else f"np.stack(list({each}))"
    if of_batches or reseeding:
        body = [*(f"{line}  # each call gets a copy of it" for line in reseeding), f"return {result}"]
        parts.append(f"def {work}(*arrays):\n" + "".join(f"    {line}\n" for line in body))
    sent = work if len(parts) > 1 else function
    parts.append(f"def {in_pool}(*arrays):\n    return {pool}.submit({sent}, *arrays).result()\n")
    plan = _Plan("\n".join([*parts, *filter(None, [of_batches])]), function, pool, in_pool, of_batches and on_batch)

    own = then(stage.after(supply), "batch", batch_size=_SAMPLE) if of_batches else stage.after(supply)
    pooled, executor = _pooled(own, plan, 1)
    with executor, proof.failing_as(f"`{function}` fails in another process"):
        is_random = not batching.same_elements(build(own), build(own))
        if batching.same_elements(build(pooled), build(pooled if is_random else own)) == is_random:
            problem = "repeats its random draws" if is_random else "gives other results"
            raise proof.Unproven(f"`{function}` {problem} in other processes")
    return dataclasses.replace(plan, is_random=is_random)


def _can_be_forked(data: Any) -> bool:
    """Keras forks a PyDataset's processes, each with a copy of every generator."""
    packages = set()

    def first_batch() -> None:
        sys.setprofile(lambda frame, *_: packages.add(str(frame.f_globals.get("__name__")).partition(".")[0]))
        try:
            data[0]
        finally:
            sys.setprofile(None)

    name = type(getattr(data, "sequence", data)).__name__
    if pooling.generators_moved_by(first_batch):
        raise proof.Unproven(f"`{name}` draws from a generator that all processes would share; use np.random")
    if "tensorflow" in packages:
        raise proof.Unproven(f"`{name}` calls TensorFlow, which can hang in a forked process")
    return True
