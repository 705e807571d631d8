"""The knobs `eager`, `xla` and `steps_per_execution` for a custom loop.

There, all three come down to making graphs of the step.
"""

import itertools
from typing import Any

import tensorflow as tf

from workbench.capture.loops.batches import Batches
from workbench.capture.loops.reach import Reach
from workbench.capture.loops.step import Groups
from workbench.compat.tensorflow_private import Function
from workbench.worker.editing.loop_edits import LoopProgram
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase, Values
from workbench.worker.knobs.eager import runs_eagerly
from workbench.worker.loops import graphs
from workbench.worker.loops.graphs import Graphs
from workbench.worker.loops.grouping import in_groups
from workbench.worker.restored import Restored
from workbench.worker.rewrites import proof

_FUSED = "steps_per_execution"


class OwnStep(KnobHandler):
    names = ("eager", "xla", _FUSED)
    phase = Phase.EXECUTION
    with_fit = False
    _plan: Graphs | None = None

    def read(self, model: Any, arguments: Arguments) -> Values:
        eager = runs_eagerly(model)
        xla = model.jit_compile and not eager
        return {"eager": eager, "xla": xla, _FUSED: model.steps_per_execution}

    def obstacles(self, model: Any, arguments: Arguments) -> Values:
        return {} if isinstance(model.step.groups, Groups) else {_FUSED: model.step.groups}

    def apply(self, target: Restored) -> None:
        model = target.model
        ignored = target.readback.ignored
        _warn_of_a_fixed_batch(target)
        asked = target.config.to_dict()
        own = self.read(model, {})
        wanted = [name for name in self.names if asked.get(name, own[name]) != own[name]]
        if _FUSED in wanted:
            ignored |= self.obstacles(model, {})
        if target.config.eager:
            if not own["eager"]:
                tf.config.run_functions_eagerly(True)
            model.run_eagerly = True
            model.jit_compile = False
            needing_graphs = [name for name in wanted if name != "eager" and asked[name]]
            ignored |= dict.fromkeys(needing_graphs, "the step runs eagerly")
        elif wanted := [name for name in wanted if name not in ignored]:
            try:
                self._make_graphs(target, wanted)
            except proof.Unproven as reason:
                ignored |= dict.fromkeys(wanted, str(reason))

    def _make_graphs(self, target: Restored, wanted: list[str]) -> None:
        model = target.model
        config = target.config
        plan = _proven_graphs(target)
        was_forced = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(False)
        if _FUSED in wanted:
            try:
                proof.once(target.workload, _FUSED, lambda: graphs.prove_groups(target, plan))
                model.steps_per_execution = config.steps_per_execution
            except proof.Unproven as reason:
                target.readback.ignored[_FUSED] = str(reason)
                if wanted == [_FUSED]:
                    tf.config.run_functions_eagerly(was_forced)
                    return
        self._plan = plan
        model.cores = graphs.as_graphs(model, plan, config.xla)
        model.run_eagerly = False
        if config.xla is not None:
            model.jit_compile = config.xla
        target.readback.notes += plan.remarks

    def write(self, edits: Edits, target: Restored) -> None:
        program = edits.program
        config = edits.config
        assert isinstance(program, LoopProgram)
        if config.eager or (self._plan and target.workload.description.settings.eager):
            edits.run_functions_eagerly(bool(config.eager))
        if not self._plan:
            return
        program.remarks += self._plan.remarks
        program.make_graphs(
            self._plan.numbers, config.xla, self._plan.shapes_vary, self._plan.doubles
        )
        if config.steps_per_execution:
            program.make_groups(config.steps_per_execution, edits.define(in_groups))


def _proven_graphs(target: Restored) -> Graphs:
    model = target.model
    if not runs_eagerly(model) and all(isinstance(core, Function) for core in model.cores):
        return Graphs()  # they are graphs already

    def prove() -> Graphs:
        x = target.arguments["x"]
        data = x if isinstance(x, Batches) else target.quick_batches()
        batches = list(itertools.islice(itertools.cycle(data), graphs.STEPS))
        return graphs.proven_graphs(target.workload, batches)

    return proof.once(target.workload, ("eager", target.config.batch_size), prove)


def _warn_of_a_fixed_batch(target: Restored) -> None:
    old = target.workload.description.written.batch_size
    if target.config.batch_size in (None, old) or "batch_size" in target.readback.ignored:
        return
    step = target.model.step
    for name, value in Reach(step.uses, step.attributes).values.items():
        if type(value) is int and value == old and "[" not in name:
            target.readback.cautions.append(
                f"The step reads `{name}`, which is {old} as the batch was. The knob does not"
                " change it."
            )
            return
