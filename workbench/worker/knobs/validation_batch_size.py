"""The `validation_batch_size` knob. The same examples must give the same metrics."""

import math
from typing import Any

from workbench.capture import callbacks
from workbench.capture.reading import callee
from workbench.capture.stages import METHODS, ONE_TO_ONE, Stage, batch_stages
from workbench.compat.datasets import rebatch
from workbench.compat.interfaces import ModelLike
from workbench.worker.editing.model import Edits
from workbench.worker.editing.program import Program
from workbench.worker.feed import batch_size_of, first_batches, is_arrays
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase
from workbench.worker.knobs.batch_size import resized, shares_batch_line
from workbench.worker.restored import Restored
from workbench.worker.rewrites import batch_metrics, proof
from workbench.worker.validation import spread_rows

_NAME = "validation_batch_size"
_COMPARED_BATCHES = 32


class ValidationBatchSize(KnobHandler):
    names, phase = (_NAME,), Phase.VALIDATION

    def read(self, model: ModelLike, arguments: Arguments) -> dict[str, Any]:
        return (
            {_NAME: batch_size_of(validation)}
            if (validation := arguments.get("validation"))
            else {}
        )

    def obstacle(self, model: ModelLike, arguments: Arguments) -> str | None:
        if not (validation := arguments.get("validation")):
            return "there is no validation data"
        for callback in filter(
            callbacks.acts_on_validation_batches, arguments.get("callbacks", ())
        ):
            return (
                f"{callbacks.name_of(callback)} acts after each validation batch, and would be"
                " called less often"
            )
        x = validation["x"]
        if not (is_arrays(x) or isinstance(x, Stage)):
            return "the validation data makes its own batches"
        if isinstance(x, Stage) and any(
            stage.arguments.get("drop_remainder") for stage in batch_stages(x)
        ):
            return "the validation drops its last examples, and would drop others"
        return (
            None
            if batch_size_of(validation)
            else "no single batch stage sets the validation's batch size"
        )

    def apply(self, target: Restored) -> None:
        self._size = None
        if not (size := target.config.validation_batch_size):
            return
        own = target.validation(before=self)
        if (reason := self.reason_against(target, {"validation": own})) or not own:
            target.readback.ignored[_NAME] = str(reason)
            return
        old = batch_size_of(own) or size
        if own["steps"] and own["steps"] * old % size:
            examples = own["steps"] * old
            target.readback.ignored[_NAME] = (
                f"validation_steps covers {examples:,} examples, no multiple of {size}"
            )
        elif old == size or proof.proven(
            target, _NAME, lambda: _same_metrics(target, own, old, size), old, size
        ):
            self._size = size

    def change_validation(self, validation: dict[str, Any], target: Restored) -> dict[str, Any]:
        return _with_size(validation, self._size, target) if self._size else validation

    def read_back(self, target: Restored) -> dict[str, Any]:
        follows = (
            target.config.batch_size and target.workload.description.written.validation_batch_size
        )
        own = target.validation(before=self) if follows else None
        size = (
            batch_size_of(own) if own else target.workload.description.written.validation_batch_size
        )
        return {_NAME: self._size or size}

    def write(self, edits: Edits, target: Restored) -> None:
        program, own = edits.program, target.validation(before=self)
        assert own and self._size
        if stage := _own_batch_stage(own["x"], target):
            found = program.call(stage.site)
            assert found
            found[0].set_argument(found[1], "batch_size", 0, str(self._size))
        elif is_arrays(own["x"]):
            program.fit_call().set(validation_batch_size=str(self._size))
        elif data := program.fit_call().get("validation_data"):
            program.fit_call().set(validation_data=f"{data}.rebatch({self._size})")
        else:
            program.by_hand(f"add .rebatch({self._size}) to the validation data")
        if steps := _with_size(own, self._size, target)["steps"]:
            program.fit_call().set(validation_steps=str(steps))


def _own_batch_stage(x: Any, target: Restored) -> Stage | None:
    """The validation's batch stage, if a line of its own makes it and no later stage counts batches."""
    if not isinstance(x, Stage) or shares_batch_line(x, target.own_arguments["x"]):
        return None
    stage = next((stage for stage in reversed(x.chain()) if stage.kind not in ONE_TO_ONE), x)
    found = stage.kind == "batch" and Program(target.workload.origins, False).call(stage.site)
    return stage if found and callee(found[1]) in METHODS["batch"] else None


def _with_size(validation: dict[str, Any], size: int, target: Restored) -> dict[str, Any]:
    x, old = validation["x"], batch_size_of(validation) or size
    changed: dict[str, Any] = {"steps": validation["steps"] and validation["steps"] * old // size}
    if is_arrays(x):
        changed["batch_size"] = size
    elif _own_batch_stage(x, target):
        changed["x"] = resized(x, old, size)
    else:
        changed["x"] = Stage("rebatch", rebatch, {"input_dataset": x, "batch_size": size})
    return validation | changed


def _same_metrics(target: Restored, own: dict[str, Any], old: int, new: int) -> bool:
    """On examples that fill whole batches of the smaller size, and at most one of the larger."""
    small, large = sorted((old, new))
    examples = small * min(_COMPARED_BATCHES, max(1, large // small))
    sample = spread_rows(own, large)
    batches = {}
    for size, arguments in ((old, sample), (new, _with_size(sample, new, target))):
        with proof.failing_as(f"the validation fails on batches of {size}"):
            batches[size] = list(
                first_batches(arguments | {"shuffle": False}).take(math.ceil(examples / size))
            )
    whole = batches[large][0]
    model = proof.moved_copy(target.workload, proof.few_rows(batches[old][0]))
    batches[large] = [batch_metrics.rows_of(whole, slice(examples))]
    results = []
    for size in (old, new):
        with proof.failing_as(f"the validation fails on batches of {size}"):
            results.append(batch_metrics.logs_on(model, batches[size]))
    proof.require_same(results[:1], results[1:], model, batch_metrics.DEPENDS)
    batch_metrics.require_same_on_other_predictions(model, whole, results[0])
    return True
