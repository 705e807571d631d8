"""The knobs `eager`, `xla` and `steps_per_execution` for a loop, where all three come down to graphs of its step."""

import itertools
from typing import Any

import tensorflow as tf

from workbench.capture.loops.batches import Batches
from workbench.capture.loops.reach import Reach
from workbench.capture.loops.step import Groups
from workbench.compat.tensorflow_private import Function
from workbench.worker.editing.loop_edits import LoopProgram
from workbench.worker.editing.model import Edits
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase
from workbench.worker.loops import graphs
from workbench.worker.loops.graphs import Graphs
from workbench.worker.loops.grouping import in_groups
from workbench.worker.restored import Restored
from workbench.worker.rewrites import proof

_FUSED = "steps_per_execution"


class OwnStep(KnobHandler):
    names, phase, with_fit = ("eager", "xla", _FUSED), Phase.EXECUTION, False

    def read(self, model: Any, arguments: Arguments) -> dict[str, Any]:
        is_eager = model.run_eagerly or tf.config.functions_run_eagerly()
        return {
            "eager": is_eager,
            "xla": model.jit_compile and not is_eager,
            _FUSED: model.steps_per_execution,
        }

    def obstacles(self, model: Any, arguments: Arguments) -> dict[str, str | None]:
        return {} if isinstance(model.step.groups, Groups) else {_FUSED: model.step.groups}

    def apply(self, target: Restored) -> None:
        model, config, ignored = target.model, target.config, target.readback.ignored
        own = self.read(model, {})
        self._plan: Graphs | None = None
        self._warn_of_a_fixed_batch(target)
        wanted = [name for name in self.names if getattr(config, name) not in (None, own[name])]
        if _FUSED in wanted and (reason := self.obstacles(model, {}).get(_FUSED)):
            ignored[_FUSED] = reason
        if config.eager:
            tf.config.run_functions_eagerly(tf.config.functions_run_eagerly() or not own["eager"])
            model.run_eagerly, model.jit_compile = True, False
            ignored |= {
                name: "the step runs eagerly"
                for name in wanted
                if name != "eager" and getattr(config, name)
            }
        elif wanted := [name for name in wanted if name not in ignored]:
            self._make_graphs(target, wanted, own["eager"])

    def _make_graphs(self, target: Restored, wanted: list[str], was_eager: bool) -> None:
        model, config, workload, ignored = (
            target.model,
            target.config,
            target.workload,
            target.readback.ignored,
        )
        plan: Graphs | None = Graphs()
        if was_eager or not all(isinstance(core, Function) for core in model.cores):
            size = config.batch_size
            plan = proof.proven(
                target,
                "eager",
                lambda: graphs.proven_graphs(workload, _first_batches(target)),
                size,
            )
        if (sure := plan) is None:
            ignored |= dict.fromkeys(wanted, ignored.pop("eager"))
            return
        was_forced = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(False)
        if _FUSED in wanted:
            if proof.proven(
                target, _FUSED, lambda: graphs.prove_groups(workload, sure, target.quick_batches())
            ):
                model.steps_per_execution = config.steps_per_execution
            elif wanted == [_FUSED]:
                tf.config.run_functions_eagerly(was_forced)
                return
        self._plan, model.cores = sure, graphs.as_graphs(model, sure, config.xla)
        model.run_eagerly, model.jit_compile = (
            False,
            model.jit_compile if config.xla is None else config.xla,
        )
        if sure.constants:
            names = ", ".join(f"`{name}`" for name in sure.constants)
            self._remark = (
                f"A graph keeps the first value of {names}. If your loop changes one, make it a"
                " tf.Variable."
            )
            target.readback.notes.append(self._remark)

    def _warn_of_a_fixed_batch(self, target: Restored) -> None:
        step, old = target.model.step, target.workload.description.written.batch_size
        if target.config.batch_size in (None, old) or "batch_size" in target.readback.ignored:
            return
        reach = Reach(step.uses, step.attributes)
        if names := [
            name
            for name, value in reach.values.items()
            if type(value) is int and value == old and "[" not in name
        ]:
            caution = (
                f"The step reads `{names[0]}`, which is {old} as the batch was. The knob does not"
                " change it."
            )
            target.readback.cautions.append(caution)

    def write(self, edits: Edits, target: Restored) -> None:
        program, config = edits.program, edits.config
        assert isinstance(program, LoopProgram)
        if config.eager or (self._plan and target.workload.description.settings.eager):
            edits.run_functions_eagerly(bool(config.eager))
        if not self._plan:
            return
        program.remarks += [self._remark] if self._plan.constants else []
        program.make_graphs(self._plan.numbers, config.xla, self._plan.shapes_vary)
        if config.steps_per_execution:
            program.make_groups(config.steps_per_execution, edits.define(in_groups))


def _first_batches(target: Restored) -> list[Any]:
    data = x if isinstance(x := target.arguments["x"], Batches) else target.quick_batches()
    return list(
        itertools.islice(itertools.cycle(itertools.islice(data, graphs.STEPS)), graphs.STEPS)
    )
