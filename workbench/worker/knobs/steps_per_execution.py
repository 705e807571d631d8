"""The `steps_per_execution` knob: several steps in one call from Python.

Keras 3 never cuts such a call short. So it would run on beyond `steps_per_epoch`,
`validation_steps`, and the `steps` of `predict` and `evaluate`.
"""

import ast
import math
from typing import Any

from workbench.capture import callbacks
from workbench.capture.building import then
from workbench.capture.describe import capabilities_of
from workbench.capture.live import restore_schedule
from workbench.capture.reading import argument
from workbench.capture.stages import Stage
from workbench.compat.interfaces import ModelLike
from workbench.config.fusing import largest_that_fits
from workbench.worker.editing.model import Edits
from workbench.worker.editing.program import Program
from workbench.worker.feed import batch_size_of
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase
from workbench.worker.restored import Restored
from workbench.worker.script_facts import may_count_steps_elsewhere

_NAME = "steps_per_execution"
_FOR_ONE_FIT = '''\
def fuse_next_fit(model, steps_per_execution):
    """For one fit alone: with fused steps, other calls would run on beyond the steps that they are given."""
    def fit(self, *args, **kwargs):
        del vars(self)["fit"]
        fused = dict.fromkeys(["train_function", "test_function", "predict_function"])
        fused["steps_per_execution"] = {steps}
        own = {name: getattr(self, name) for name in fused}
        vars(self).update(fused)
        try:
            return self.fit(*args, **kwargs)
        finally:
            vars(self).update(own)
    vars(model)["fit"] = fit.__get__(model)
'''
_FITTING_THE_EPOCH = 'int(np.gcd(steps_per_execution, kwargs.get("steps_per_epoch") or 0))'


class StepsPerExecution(KnobHandler):
    names, phase, with_fit = (_NAME,), Phase.FUSING, True
    _steps: int | None = None  # the value that was set

    def read(self, model: ModelLike, arguments: Arguments) -> dict[str, Any]:
        steps = model.steps_per_execution  # a variable, in Keras 2
        return {_NAME: int(steps.numpy()) if hasattr(steps, "numpy") else steps}

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        if arguments.get("is_unsized") and not capabilities_of(model).fuses_unsized_data:
            return "Keras 2 fuses steps only on data whose length it knows"
        for callback in arguments.get("callbacks", ()):
            if callbacks.acts_on_training_batches(callback) or callbacks.acts_on_validation_batches(
                callback
            ):
                return (
                    f"{callbacks.name_of(callback)} acts after single batches, and would be called"
                    " less often"
                )
            if callbacks.counts_steps(callback):
                return (
                    f"{callbacks.name_of(callback)} passes `steps` to the model, which would run on"
                    " beyond them"
                )
        return None

    def apply(self, target: Restored) -> None:
        if not (wanted := target.config.steps_per_execution):
            return
        if wanted > 1 and (reason := self._why_not(target, wanted)):
            target.readback.ignored[_NAME] = reason
            return
        whole = _whole_steps(target, self) if wanted > 1 else None
        self._steps = target.model.steps_per_execution = largest_that_fits(wanted, whole)
        if self._steps != wanted:
            note = (
                f"{self._steps} steps are fused, not {wanted}: Keras would run on beyond the"
                f" {whole:,} that you set."
            )
            target.readback.notes.append(note)

    def _why_not(self, target: Restored, wanted: int) -> str | None:
        own = target.model.steps_per_execution
        if wanted == own:
            return None
        if reason := self.reason_against(target, {}):
            return reason
        whole = _whole_steps(target, self)
        if whole and whole % own:
            return (
                f"your own value of {own} runs on beyond the steps that you set, and another would"
                " run other steps"
            )
        if largest_that_fits(wanted, whole) == 1:
            return (
                f"no value up to {wanted} divides steps_per_epoch and validation_steps, beyond"
                " which Keras would run"
            )
        return None

    def change_validation(self, validation: dict[str, Any], target: Restored) -> dict[str, Any]:
        if not self._needs_take(validation, target):
            return validation
        return validation | {"x": then(validation["x"], "take", count=validation["steps"])}

    def _needs_take(self, validation: dict[str, Any] | None, target: Restored) -> bool:
        """Whether the validation's pipeline must end after `validation_steps`, where no call does."""
        if not target.workload.capabilities.fuses_past_epoch_end:
            return False
        if not (self._steps and validation and validation["steps"]):
            return False
        return isinstance(validation["x"], Stage) and bool(validation["steps"] % self._steps)

    def write(self, edits: Edits, target: Restored) -> None:
        program = edits.program
        if self._needs_take(validation := target.validation(before=self), target):
            assert validation
            fit = program.fit_call()
            is_unchanged = (
                validation["steps"] == restore_schedule(target.workload)["validation_steps"]
            )
            own_steps = fit.get("validation_steps") if is_unchanged else None
            take = f".take({own_steps or validation['steps']})"
            if data := fit.get("validation_data"):
                fit.set(validation_data=data + take)
            else:
                program.by_hand(f"add {take} to the validation data")
        if edits.config.precompute:
            return  # it compiles the head with this value, and the model itself stays as it is
        is_computed = self._epoch_is_computed(program, target)
        counts_elsewhere = may_count_steps_elsewhere(program.origins)
        overruns = self._steps != 1 and target.workload.capabilities.fuses_past_epoch_end
        if not overruns or not (is_computed or counts_elsewhere):
            edits.set_compile_argument(_NAME, self._steps)
            return
        name = program.unused_name("fuse_next_fit")
        text = _FOR_ONE_FIT.replace("{steps}", _FITTING_THE_EPOCH if is_computed else _NAME)
        program.before_fit("", *program.localised(text, {"fuse_next_fit": name}), "")
        program.before_fit(f"{name}({program.model}, steps_per_execution={self._steps})")

    def _epoch_is_computed(self, program: Program, target: Restored) -> bool:
        """Whether the fused steps divide a `steps_per_epoch` that another fold or another run may find otherwise."""
        steps = target.script.steps_per_epoch
        if (
            not (steps and self._steps and target.workload.description.whole_steps)
            or steps % self._steps
        ):
            return False
        return not isinstance(argument(program.fit[1], "steps_per_epoch", None), ast.Constant)


def _whole_steps(target: Restored, knob: KnobHandler) -> int | None:
    """Return the number that fused steps must divide.

    Other batch sizes change the steps that the user has set.
    """
    whole, config = target.workload.description.whole_steps, target.config
    if not whole or not (config.batch_size or config.validation_batch_size):
        return whole
    steps = target.script.steps_per_epoch or 0
    old, new = batch_size_of(target.own_arguments), batch_size_of(target.unrewritten().arguments)
    if steps and old and new:
        steps = max(1, steps * old // new)
    held = (
        target.validation(before=knob)
        if restore_schedule(target.workload).get("validation_steps")
        else None
    )
    held_steps = held["steps"] if held and not isinstance(held["x"], Stage) else 0
    return math.gcd(steps, held_steps) or None
