"""The `processes` knob: run a map's Python function, or a PyDataset, in several processes."""

import ast
import dataclasses
import functools
import os
import re
from dataclasses import dataclass
from typing import Any

import keras
import loky
import tensorflow as tf

from workbench.capture.building import build, then
from workbench.capture.reading import argument, end_of
from workbench.capture.stages import INPUT, Stage, linked
from workbench.compat import tensorflow_private
from workbench.compat.interfaces import ModelLike
from workbench.worker.editing.model import Edits
from workbench.worker.editing.pipeline import can_move
from workbench.worker.editing.program import Call, Program
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase
from workbench.worker.pipeline import behaviour, concurrency, spread
from workbench.worker.pipeline.behaviour import Behaviour
from workbench.worker.pipeline.variation import changing_input
from workbench.worker.restored import Restored
from workbench.worker.rewrites import batching, forking, pooling, proof

_NAME = "processes"
_SAMPLE, _SECONDS = 8, 0.15
_OTHER_DRAWS = (
    "Each call in a process starts from a fresh seed, which your own generator gives in order. "
    "So the data draws other numbers than before, and a seeded script still repeats them."
)
_WITH_SEED = """\
def new_seed():
    return tf.numpy_function(lambda: {draw}, [], tf.int64)

def with_seed(*parts):  # one after the other, so it does not matter which process gets which element
    return new_seed(), *parts
"""
_PASSING_SEED = """\
traced_seeds = []

def passing_seed(function):
    def mapped(seed, *parts):
        traced_seeds.append(seed)
        results = function(*parts)
        traced_seeds.pop()
        return results
    return mapped

def its_seed():
    return traced_seeds[-1] if traced_seeds else new_seed()
"""
_HELPERS = ("new_seed", "with_seed", "traced_seeds", "passing_seed", "its_seed")


@dataclass(frozen=True)
class _Plan:
    text: str  # with {count}
    function: str  # the user's name for the Python function
    pool: str  # these are names that the text defines
    in_pool: str
    batch_map: str | None  # if the map is replaced by one for whole batches
    # The names that the text has for `_HELPERS`; empty if the function draws nothing.
    helpers: dict[str, str]


class Processes(KnobHandler):
    names, phase = (_NAME,), Phase.ORDER

    def read(self, model: ModelLike, arguments: Arguments) -> dict[str, Any]:
        x = arguments.get("x")
        return (
            {_NAME: x.workers}
            if isinstance(x, keras.utils.PyDataset) and x.use_multiprocessing
            else {}
        )

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        x = arguments["x"]
        has_python = isinstance(x, keras.utils.PyDataset) or (
            isinstance(x, Stage) and _python_map(x)
        )
        return None if has_python else "the data has no Python map, and is no PyDataset"

    def apply(self, target: Restored) -> None:
        self._plan: _Plan | None = None
        self._seeding = ""  # the lines that a PyDataset needs
        if not (count := target.config.processes):
            return
        x = target.arguments["x"]
        if reason := self.obstacle(target.model, target.arguments) or _why_not_in_this_script(
            x, target
        ):
            target.readback.ignored[_NAME] = reason
        elif isinstance(x, Stage):
            stages = [stage.kind for stage in x.chain() if stage.kind != "prefetch"]
            self._plan = proof.proven(target, _NAME, lambda: _proven_plan(x, target), stages)
            if self._plan:
                self._stage = _python_map(x)
                target.arguments["x"], _ = _pooled(x, self._plan, count)
                target.readback.notes += [_OTHER_DRAWS] if self._plan.helpers else []
        elif count == 1:
            x.workers, x.use_multiprocessing = 1, False
        elif (
            seeding := proof.proven(
                target, _NAME, lambda: forking.proven_seeding(target.spare_data())
            )
        ) is not None:
            self._seeding = seeding
            proof.run_code(seeding, {"data": getattr(x, "sequence", x), "os": os})
            x.workers, x.use_multiprocessing = count, True
            target.readback.notes += [_OTHER_DRAWS] if seeding else []

    def read_back(self, target: Restored) -> dict[str, Any]:
        return (
            {_NAME: target.config.processes}
            if self._plan
            else self.read(target.model, target.arguments)
        )

    def write(self, edits: Edits, target: Restored) -> None:
        program, count, plan = edits.program, edits.config.processes, self._plan
        if self._seeding or (plan and plan.helpers):
            program.remarks.append(_OTHER_DRAWS)
        if self._seeding:
            names = {"data": program.data, "SeededBatches": program.unused_name("SeededBatches")}
            program.before_fit(*program.localised(self._seeding, names))
        if plan is None:
            edits.set_on_data(target.arguments["x"], workers=count, use_multiprocessing=count != 1)
            return
        assert self._stage
        mapping = program.call(self._stage.site)
        places = [mapping] if plan.batch_map else _redirect_calls(program, plan, mapping)
        text = plan.text.replace("{count}", str(count)) + "\n"
        if place := next(filter(None, places), None):
            source, node = place
            source.insert_before(
                source.statements_around(end_of(node))[0], program.localised(text, {}, source)
            )
        else:
            program.before_fit(*program.localised(text))
            program.by_hand(
                "move the definitions below before your pipeline, whose map must call"
                f" {plan.in_pool}"
            )


def _redirect_calls(program: Program, plan: _Plan, mapping: Call | None) -> list[Call | None]:
    """Send the user's calls of the Python function to the pool. Return those calls."""
    calls = [
        (source, call)
        for wrapper in pooling.WRAPPERS
        for source, call in program.calls_of(wrapper)
        if (given := argument(call, "func", 0)) and ast.unparse(given) == plan.function
    ]
    for source, call in calls:
        function, inputs = argument(call, "func", 0), argument(call, "inp", 1)
        assert function
        source.replace(function, plan.in_pool)
        if plan.helpers and inputs:
            source.surround(inputs, f"[{plan.helpers['its_seed']}(), *", "]")
    mapped = mapping and argument(mapping[1], "map_func", 0)
    if plan.helpers and mapping and mapped and isinstance(mapping[1].func, ast.Attribute):
        mapping[0].append(mapping[1].func.value, f".map({plan.helpers['with_seed']})")
        mapping[0].surround(mapped, f"{plan.helpers['passing_seed']}(", ")")
    elif plan.helpers:
        program.by_hand(
            "write your map as"
            f" .map({plan.helpers['with_seed']}).map({plan.helpers['passing_seed']}(...))"
        )
    return list(calls)


def _why_not_in_this_script(x: Any, target: Restored) -> str | None:
    if not isinstance(x, Stage):
        return (
            concurrency.why_whole_epochs(x, target.script) if target.config.processes != 1 else None
        )
    stage = _python_map(x)
    assert stage
    if reason := changing_input(stage, target.script.changing):
        return f"{reason}, and other processes may not see that"
    return concurrency.why_order_matters(stage, target.script) or concurrency.why_not_ahead(
        x, target.script
    )


def _python_map(pipeline: Stage) -> Stage | None:
    return next(
        (
            stage
            for stage in reversed(pipeline.chain())
            if stage.kind == "map" and stage.calls_python
        ),
        None,
    )


def _pooled(pipeline: Stage, plan: _Plan, count: int) -> tuple[Stage, Any]:
    """The pipeline under the plan, and its pool."""
    stage = _python_map(pipeline)
    assert stage
    space = pooling.users_globals(stage)
    space |= {name: pooling.as_defined(space[name]) for name in space.keys() & {plan.function}}
    names = proof.run_code(plan.text.replace("{count}", str(count)), space | {"loky": loky})
    # Twice as many calls as processes, so that none waits for its next input.
    calls = {
        "num_parallel_calls": 2 * count,
        "force_synchronous": None,
        "use_unbounded_threadpool": True,
    }
    with_seed = names[plan.helpers["with_seed"]] if plan.helpers else None
    if plan.batch_map:
        function = tf.autograph.experimental.do_not_convert(names[plan.batch_map])
        batched = [
            Stage(
                "map",
                stage.make,
                stage.changed(map_func=function, **calls).arguments,
                stage.operations,
            )
        ]
        if with_seed:
            serial = {
                INPUT: stage.input,
                "map_func": tf.autograph.experimental.do_not_convert(with_seed),
            }
            batched.insert(0, Stage("map", stage.make, serial, stage.operations))
        batch = batching.maps_before_batch(pipeline)[1]
        assert batch
        return batching.moved_behind(pipeline, batch, [stage], batched), names[plan.pool]

    def in_pool(_wrapper: str, _own: Any, call: Any, _inputs: list[Any]) -> Any:
        seeds = [names[plan.helpers["its_seed"]]()] if with_seed else []
        return call(names[plan.in_pool], *seeds)

    changed = stage.changed(map_func=pooling.replacing_python(stage.function, in_pool), **calls)
    if with_seed:
        passing_seed = names[plan.helpers["passing_seed"]]
        changed = dataclasses.replace(
            changed, make=functools.partial(_seeded_map, stage.make, with_seed, passing_seed)
        )
    return (
        linked([changed if part is stage else part for part in pipeline.chain()]),
        names[plan.pool],
    )


def _seeded_map(
    make: Any,
    with_seed: Any,
    passing_seed: Any,
    /,
    input_dataset: Any,
    map_func: Any,
    **options: Any,
) -> Any:
    """Build both maps as one stage, since `write` edits them within the user's own call."""
    seeded = input_dataset.map(tf.autograph.experimental.do_not_convert(with_seed))
    converted = tensorflow_private.with_autograph(map_func)
    return make(
        seeded, tf.autograph.experimental.do_not_convert(passing_seed(converted)), **options
    )


def _proven_plan(pipeline: Stage, target: Restored) -> _Plan:
    stage, program = _python_map(pipeline), Program(target.workload.origins, has_labels=False)
    assert stage and stage.input
    call, space = pooling.python_call(stage), pooling.users_globals(stage)
    if not (function := pooling.name_of(call.function, space)):
        raise proof.Unproven(
            f"the Python function of the {stage.name} has no global name; define it at the top"
            " level"
        )
    seen = behaviour.of_stage(stage, _SECONDS)
    supply = spread.repeatable_sample(stage.input, _SAMPLE, _SECONDS, least=_SAMPLE)
    pooling.require_portable(stage, call, supply, seen)
    seeding = pooling.seeding(seen.generators, space) if seen.generators else None
    stem = function.rpartition(".")[2]
    pool, work, in_pool, on_batch = map(
        program.unused_name, ("pool", f"{stem}_each", f"{stem}_in_pool", f"{stem}_batch")
    )
    maps, batch = batching.maps_before_batch(pipeline)
    is_last = batch and maps[:1] == [stage] and can_move(program, stage, batch)
    of_batches = (
        pooling.batch_map(stage, call, on_batch, in_pool, bool(seeding)) if is_last else None
    )

    options = ', env={"CUDA_VISIBLE_DEVICES": ""}' if target.workload.description.gpus else ""
    parts = [
        f"{seeding.imports if seeding else ''}{pool} ="
        f" loky.ProcessPoolExecutor({{count}}{options})\n"
    ]
    result = f"{function}(*arrays)"
    if of_batches:
        many, each = isinstance(call.outputs, list | tuple), f"map({function}, *arrays)"
        result = (
            f"[np.stack(parts) for parts in zip(*{each})]" if many else f"np.stack(list({each}))"
        )
    parameters, given = (
        ("seed, *arrays", "int(seed), *arrays") if seeding else ("*arrays", "*arrays")
    )
    if of_batches or seeding:
        body = [*(seeding.lines if seeding else ()), f"return {result}"]
        parts.append(f"def {work}({parameters}):\n" + "".join(f"    {line}\n" for line in body))
    sent = work if len(parts) > 1 else function
    parts.append(
        f"def {in_pool}({parameters}):\n    return {pool}.submit({sent}, {given}).result()\n"
    )
    helpers = {name: program.unused_name(name) for name in _HELPERS} if seeding else {}
    if seeding:
        texts = [_WITH_SEED] if of_batches else [_WITH_SEED, _PASSING_SEED]
        renamed = re.sub(r"\w+", lambda word: helpers.get(word[0], word[0]), "\n".join(texts))
        parts.append(renamed.format(draw=seeding.draw))
    text = "\n".join([*parts, *filter(None, [of_batches])])
    plan = _Plan(text, function, pool, in_pool, of_batches and on_batch, helpers)

    own = (
        then(stage.after(supply), "batch", batch_size=_SAMPLE)
        if of_batches
        else stage.after(supply)
    )
    _require_same_in_pool(own, plan, seen)
    return plan


def _require_same_in_pool(own: Stage, plan: _Plan, seen: Behaviour) -> None:
    pooled, executor = _pooled(own, plan, 1)
    with (
        executor,
        behaviour.moved_generators(),
        proof.failing_as(f"`{plan.function}` fails in another process"),
    ):
        if not seen.is_random:
            if not batching.same_elements(build(pooled), build(own)):
                raise proof.Unproven(f"`{plan.function}` gives other results in other processes")
        elif batching.same_elements(build(pooled), build(pooled)) and not seen.generators:
            raise proof.Unproven(f"`{plan.function}` repeats its random draws in other processes")
