"""Write the code that calls a map's Python function in a pool of processes, and run that code.

A map that does nothing but call Python is replaced by one for whole batches. In any other map, only
the call goes to the pool.
"""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

import loky
import tensorflow as tf

from workbench.capture.building import build, then
from workbench.capture.stages import INPUT, Stage, linked
from workbench.compat.tensorflow_private import with_autograph
from workbench.worker.editing.pipeline import can_move
from workbench.worker.editing.program import Program
from workbench.worker.pipeline import behaviour, spread
from workbench.worker.pipeline.behaviour import Behaviour
from workbench.worker.restored import Restored
from workbench.worker.rewrites import batching, pooling, proof
from workbench.worker.rewrites.pooling import PythonCall, Seeding
from workbench.worker.rewrites.proof import Unproven, without_autograph

_EXAMPLES = 8
_SECONDS = 0.15
# In these templates, `$name` is a name that the code defines, and that the user's must not have.
_WITH_SEED = """\
def $new_seed():
    return tf.numpy_function(lambda: {draw}, [], tf.int64)

def $with_seed(*parts):
    # Seeds are drawn in order, so it does not matter which process gets which element.
    return $new_seed(), *parts
"""
_PASSING_SEED = """\
$traced_seeds = []

def $passing_seed(function):
    def mapped(seed, *parts):
        $traced_seeds.append(seed)
        results = function(*parts)
        $traced_seeds.pop()
        return results
    return mapped

def $its_seed():
    return $traced_seeds[-1] if $traced_seeds else $new_seed()
"""


@dataclass(frozen=True)
class PooledMap:
    template: str  # the definitions, with {count} for the number of processes
    function: str  # the user's name for the Python function
    names: dict[str, str]  # each `$name` of the templates -> what the definitions call it

    @property
    def is_batched(self) -> bool:
        return "batch" in self.names

    @property
    def is_seeded(self) -> bool:
        return "with_seed" in self.names

    def text(self, count: int | None) -> str:
        return self.template.replace("{count}", str(count))

    def applied_to(self, pipeline: Stage, count: int | None) -> tuple[Stage, Any]:
        """Run the definitions. Return the pipeline that uses them, and the pool."""
        stage = pooling.python_map(pipeline)
        assert stage and count
        namespace = pooling.users_globals(stage) | {"loky": loky}
        if self.function in namespace:
            namespace[self.function] = pooling.as_defined(namespace[self.function])
        namespace = proof.run_code(self.text(count), namespace)
        defined = {key: namespace[name] for key, name in self.names.items()}
        # Twice as many calls as processes, so that none waits for its next input.
        parallel = stage.changed(
            num_parallel_calls=2 * count, force_synchronous=None, use_unbounded_threadpool=True
        )
        if self.is_batched:
            new = _maps_on_batches(parallel, defined)
            return batching.moved_behind_batch(pipeline, [stage], new), defined["pool"]
        redirected = _redirected(parallel, defined)
        chain = [redirected if each is stage else each for each in pipeline.chain()]
        return linked(chain), defined["pool"]


def _maps_on_batches(stage: Stage, defined: proof.Namespace) -> list[Stage]:
    """Return new stages, so that `code` removes the user's map and adds these."""
    maps = [stage.arguments | {"map_func": without_autograph(defined["batch"])}]
    if "with_seed" in defined:
        maps.insert(0, {INPUT: stage.input, "map_func": without_autograph(defined["with_seed"])})
    return [Stage("map", stage.make, arguments, stage.operations) for arguments in maps]


def _redirected(stage: Stage, defined: proof.Namespace) -> Stage:
    """Return the map with its call of Python sent to the pool, as `code` edits that call."""
    is_seeded = "with_seed" in defined

    def in_pool(_name: str, wrapper: Any, _function: Any, inputs: list[Any]) -> Any:
        seeds = [defined["its_seed"]()] if is_seeded else []
        return wrapper(defined["in_pool"], seeds + inputs)

    def make_seeded(input_dataset: Any, map_func: Any, **options: Any) -> Any:
        """Build both maps as one stage, since `code` edits them within the user's own call."""
        seeded = input_dataset.map(without_autograph(defined["with_seed"]))
        function = defined["passing_seed"](with_autograph(map_func))
        return stage.make(seeded, without_autograph(function), **options)

    redirected = stage.changed(map_func=pooling.intercepting_python(stage, in_pool))
    return dataclasses.replace(redirected, make=make_seeded) if is_seeded else redirected


def proven_plan(pipeline: Stage, target: Restored) -> PooledMap:
    stage = pooling.python_map(pipeline)
    assert stage and stage.input
    call = pooling.python_call(stage)
    namespace = pooling.users_globals(stage)
    function = pooling.name_of(call.function, namespace)
    if not function:
        raise Unproven(
            f"the Python function of the {stage.name} has no global name; define it at the top"
            " level"
        )
    seen = behaviour.of_stage(stage, _SECONDS)
    sample = stage.after(spread.repeatable_sample(stage.input, _EXAMPLES, _SECONDS, _EXAMPLES))
    pooling.require_portable(sample, call.function, seen)
    seeding = pooling.seeding(seen.generators, namespace) if seen.generators else None

    program = Program(target.workload.origins, has_labels=False)
    batch_map = None
    is_last_map = batching.movable_maps(pipeline)[:1] == [stage]
    if is_last_map and can_move(program, stage, batching.batch_stage(pipeline)):
        batch_map = _batch_map(stage, call, takes_seed=bool(seeding))
    if batch_map:
        sample = then(sample, "batch", batch_size=_EXAMPLES)
    has_gpus = bool(target.workload.description.gpus)
    plan = _named(_definitions(function, call, seeding, batch_map, has_gpus), function, program)
    _require_same_in_pool(sample, plan, seen)
    return plan


def _definitions(
    function: str, call: PythonCall, seeding: Seeding | None, batch_map: str | None, has_gpus: bool
) -> str:
    options = ', env={"CUDA_VISIBLE_DEVICES": ""}' if has_gpus else ""
    parts = [f"$pool = loky.ProcessPoolExecutor({{count}}{options})\n"]
    parameters = arguments = "*arrays"
    body = []
    if seeding:
        parts[0] = seeding.imports + parts[0]
        parameters = "seed, *arrays"
        arguments = "int(seed), *arrays"
        body += seeding.lines
    if not batch_map:
        body.append(f"return {function}(*arrays)")
    elif isinstance(call.outputs, list | tuple):
        body.append(f"return [np.stack(parts) for parts in zip(*map({function}, *arrays))]")
    else:
        body.append(f"return np.stack(list(map({function}, *arrays)))")
    if seeding or batch_map:
        parts.append(_function("$each", parameters, body))
        function = "$each"
    submit = f"return $pool.submit({function}, {arguments}).result()"
    parts.append(_function("$in_pool", parameters, [submit]))
    if seeding:
        parts.append(_WITH_SEED.format(draw=seeding.draw))
    if seeding or batch_map:
        parts.append(batch_map or _PASSING_SEED)
    return "\n".join(parts)


def _function(name: str, parameters: str, body: list[str]) -> str:
    return f"def {name}({parameters}):\n" + "".join(f"    {line}\n" for line in body)


def _named(template: str, function: str, program: Program) -> PooledMap:
    """Give each `$name` a name that the user's code does not have."""
    names = {}

    def name_for(match: re.Match[str]) -> str:
        key = wanted = match[1]
        if key in {"each", "in_pool", "batch"}:
            wanted = f"{function.rpartition('.')[2]}_{key}"
        names[key] = program.unused_name(wanted)
        return names[key]

    return PooledMap(re.sub(r"\$(\w+)", name_for, template), function, names)


def _batch_map(stage: Stage, call: PythonCall, takes_seed: bool) -> str | None:
    """Return a map for whole batches, if this one only calls Python and declares shapes."""
    returned = _as_list(call.map_outputs)
    if call.wrapper != "numpy_function" or len(call.map_inputs) > 3:
        return None
    if not all(map(tf.is_tensor, [*call.map_inputs, *returned])):
        return None
    parameters = ["x", "y", "weights"][: len(call.map_inputs)]
    expressions = dict(zip(map(id, call.map_inputs), parameters, strict=True))
    inputs = [expressions.get(_source_id(tensor), "") for tensor in call.inputs]
    dtypes = ", ".join(f"tf.{result.dtype.name}" for result in _as_list(call.outputs))
    if isinstance(call.outputs, list | tuple):
        results = {id(result): f"out[{index}]" for index, result in enumerate(call.outputs)}
        dtypes = f"[{dtypes}]"
    else:
        results = {id(call.outputs): "out"}
    outputs = []
    for tensor, spec in zip(returned, tf.nest.flatten(build(stage).element_spec), strict=True):
        result = results.get(_source_id(tensor))
        if result and spec.shape.rank is not None:
            result = f"tf.ensure_shape({result}, {(None, *spec.shape)})"
        outputs.append(result or expressions.get(_source_id(tensor), ""))
    if not inputs or "" in inputs + outputs:  # the map computes something of its own
        return None
    seed = ["seed"] if takes_seed else []
    body = [
        f"out = tf.numpy_function($in_pool, [{', '.join(seed + inputs)}], {dtypes})",
        f"return {', '.join(outputs)}",
    ]
    return _function("$batch", ", ".join(seed + parameters), body)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _source_id(tensor: Any) -> int:
    """Return the id of the tensor whose shape this one only declares."""
    while tf.is_symbolic_tensor(tensor) and tensor.op.type in {"EnsureShape", "Identity"}:
        tensor = tensor.op.inputs[0]
    return id(tensor)


def _require_same_in_pool(sample: Stage, plan: PooledMap, seen: Behaviour) -> None:
    pooled, pool = plan.applied_to(sample, 1)
    name = f"`{plan.function}`"
    with pool, behaviour.moved_generators(), proof.failing_as(f"{name} fails in another process"):
        if not seen.is_random:
            if not batching.same_elements(build(pooled), build(sample)):
                raise Unproven(f"{name} gives other results in other processes")
        elif batching.same_elements(build(pooled), build(pooled)) and not seen.generators:
            raise Unproven(f"{name} repeats its random draws in other processes")
