"""The `processes` knob: run a map's Python function, or a PyDataset, in several processes."""

import ast
import os

import keras

from workbench.capture.reading import argument, end_of
from workbench.capture.stages import Stage
from workbench.compat.interfaces import ModelLike
from workbench.worker.declined import Declined, decline_if
from workbench.worker.editing.model import Edits
from workbench.worker.editing.program import Program
from workbench.worker.editing.source import Call
from workbench.worker.knobs.base import Arguments, Phase, Values
from workbench.worker.knobs.rewrite import Rewrite
from workbench.worker.pipeline import concurrency
from workbench.worker.pipeline.variation import changing_input
from workbench.worker.restored import Restored
from workbench.worker.rewrites import forking, pooled_map, pooling, proof
from workbench.worker.rewrites.pooled_map import PooledMap

_OTHER_DRAWS = (
    "Each call in a process starts from a fresh seed, which your own generator gives in order. "
    "So the data draws other numbers than before, and a seeded script still repeats them."
)


class Processes(Rewrite[PooledMap | str]):
    """The plan for a PyDataset is just the lines that seed its batches, which may be none."""

    names = ("processes",)
    phase = Phase.ORDER
    describes_model = False
    plan = ""

    def read(self, model: ModelLike, arguments: Arguments) -> Values:
        x = arguments["x"]
        is_forked = isinstance(x, keras.utils.PyDataset) and x.use_multiprocessing
        return {"processes": x.workers if is_forked else None}

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        if isinstance(arguments["x"], keras.utils.PyDataset) or pooling.python_map(arguments["x"]):
            return None
        return "the data has no Python map, and is no PyDataset"

    def change(self, value: int, target: Restored) -> None:
        x = target.arguments["x"]
        if value == 1 and isinstance(x, keras.utils.PyDataset):
            x.workers = 1
            x.use_multiprocessing = False
        else:
            self.rewrite(target)

    def check(self, target: Restored) -> None:
        super().check(target)
        x = target.arguments["x"]
        self._map = pooling.python_map(x)
        if not self._map:
            decline_if(concurrency.why_whole_epochs(x, target.script))
            return
        if reason := changing_input(self._map, target.script.changing):
            raise Declined(f"{reason}, and other processes may not see that")
        decline_if(concurrency.why_order_matters(self._map, target.script))
        decline_if(concurrency.why_not_ahead(x, target.script))

    def depends_on(self, target: Restored) -> object:
        stages = target.pipeline.chain() if target.pipeline else []
        return [stage.kind for stage in stages if stage.kind != "prefetch"]

    def prove(self, target: Restored) -> PooledMap | str:
        if target.pipeline:
            return pooled_map.proven_plan(target.pipeline, target)
        return forking.proven_seeding(target.spare_data())

    def run(self, target: Restored) -> None:
        x = target.arguments["x"]
        if isinstance(self.plan, PooledMap):
            target.arguments["x"], _ = self.plan.applied_to(x, target.config.processes)
        else:
            proof.run_code(self.plan, {"data": getattr(x, "sequence", x), "os": os})
            x.workers = target.config.processes
            x.use_multiprocessing = True
        target.readback.notes += self._remarks()

    def _remarks(self) -> list[str]:
        is_seeded = self.plan.is_seeded if isinstance(self.plan, PooledMap) else self.plan
        return [_OTHER_DRAWS] if is_seeded else []

    def read_back(self, target: Restored) -> Values:
        if self.is_applied:
            return super().read_back(target)
        return self.read(target.model, target.arguments)

    def write(self, edits: Edits, target: Restored) -> None:
        program = edits.program
        count = edits.config.processes
        program.remarks += self._remarks()
        if isinstance(self.plan, PooledMap):
            assert self._map
            _write_pool(program, self.plan, self._map, count)
            return
        if self.plan:
            names = {"data": program.data, "SeededBatches": program.unused_name("SeededBatches")}
            program.before_fit(*program.localised(self.plan, names))
        edits.set_on_data(target.arguments["x"], workers=count, use_multiprocessing=count != 1)


def _write_pool(program: Program, plan: PooledMap, stage: Stage, count: int | None) -> None:
    """Put the definitions before their first use.

    A map on whole batches needs no more, since the code for it follows from the changed pipeline.
    """
    first_use = map_call = program.call(stage.site)
    if not plan.is_batched:
        first_use = _redirect_calls(program, plan)
        if plan.is_seeded:
            _pass_seeds(program, plan, map_call)
    text = plan.text(count) + "\n"
    if first_use:
        source, call = first_use
        statement = source.statements_around(end_of(call))[0]
        source.insert_before(statement, program.localised(text, {}, source))
    else:
        program.before_fit(*program.localised(text))
        program.by_hand(
            "move the definitions below before your pipeline, whose map must call"
            f" {plan.names['in_pool']}"
        )


def _redirect_calls(program: Program, plan: PooledMap) -> Call | None:
    """Send the user's calls of the Python function to the pool, and return the first of them."""
    first = None
    for wrapper in pooling.WRAPPERS:
        for found in program.calls_of(wrapper):
            source, call = found
            function = argument(call, "func", 0)
            if not function or ast.unparse(function) != plan.function:
                continue
            first = first or found
            source.replace(function, plan.names["in_pool"])
            inputs = argument(call, "inp", 1)
            if inputs and plan.is_seeded:
                source.surround(inputs, f"[{plan.names['its_seed']}(), *", "]")
    return first


def _pass_seeds(program: Program, plan: PooledMap, map_call: Call | None) -> None:
    with_seed = f".map({plan.names['with_seed']})"
    passing_seed = plan.names["passing_seed"]
    if map_call:
        source, call = map_call
        function = argument(call, "map_func", 0)
        if function and isinstance(call.func, ast.Attribute):
            source.append(call.func.value, with_seed)
            source.surround(function, f"{passing_seed}(", ")")
            return
    program.by_hand(f"write your map as {with_seed}.map({passing_seed}(...))")
