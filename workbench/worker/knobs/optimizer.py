"""The knobs `optimizer`, `learning_rate` and `accumulate`, which together make the optimizer."""

import contextlib
import json
import math
import re
from typing import Any

import keras

from workbench.capture.describe import optimizers_of
from workbench.compat import keras_private
from workbench.compat.interfaces import ModelLike
from workbench.config import Config, own_classes, specs
from workbench.errors import WorkloadError
from workbench.worker.editing.expressions import constructor
from workbench.worker.editing.model import Edits
from workbench.worker.editing.optimizers import edit_own_optimizer, replace_in_compile
from workbench.worker.knobs.base import Arguments, KnobHandler, Phase
from workbench.worker.restored import Restored


class Optimizer(KnobHandler):
    names, phase = ("optimizer", "learning_rate", "accumulate"), Phase.WEIGHTS

    def read(self, model: ModelLike, arguments: Arguments) -> dict[str, Any]:
        for optimizer in optimizers_of(model).values():
            name, rate = type(optimizer).__name__, keras_private.learning_rate_of(optimizer)
            if callable(rate):
                schedule, rate = (
                    rate,
                    {"class_name": getattr(rate, "__name__", type(rate).__name__)},
                )
                with contextlib.suppress(Exception):  # its get_config is missing, or fails
                    rate = specs.spec_of(schedule, specs.SCHEDULE) or rate
            return {
                "optimizer": name if name in specs.OPTIMIZERS else {"class_name": name},
                "learning_rate": (
                    rate if isinstance(rate, dict) or 0 < (rate or 0) < math.inf else None
                ),
                "accumulate": optimizer.gradient_accumulation_steps or 1,
            }
        return {}

    def apply(self, target: Restored) -> None:
        model, config, readback = target.model, target.config, target.readback
        set_knobs = [name for name in self.names if getattr(config, name) is not None]
        self._own = optimizers_of(model) if set_knobs else {}
        if not self._own:
            readback.ignored.update(
                dict.fromkeys(set_knobs, "the model has no optimizer as an attribute")
            )
        for attribute, old in self._own.items():
            with target.strategy.scope():
                if (new := changed_optimizer(old, config, config.accumulate)) is not old:
                    replace_optimizer(model, attribute, new)
            if new is not old and int(old.iterations.numpy()) and not config.optimizer:
                readback.notes.append(
                    "The optimizer's state starts afresh, since a built one cannot take this"
                    " change."
                )

    def read_back(self, target: Restored) -> dict[str, Any]:
        values = self.read(target.model, target.arguments)
        # A spec holds arguments, which `read` may not give.
        for name in ("optimizer", "learning_rate"):
            if (
                isinstance(spec := getattr(target.config, name), dict)
                and name not in target.readback.ignored
            ):
                values[name] = spec
        return values

    def write(self, edits: Edits, target: Restored) -> None:
        program = edits.program
        for attribute, optimizer in optimizers_of(target.model).items():
            own = self._own[attribute]
            is_new = optimizer is not own
            is_compiled = attribute == "optimizer" and edits.compile is not None
            if is_compiled and edit_own_optimizer(
                edits, own, optimizer, target.workload.description.written
            ):
                return
            if (
                is_compiled
                and (is_new or edits.config.accumulate)
                and replace_in_compile(edits, optimizer)
            ):
                return
            if is_new or edits.config.accumulate:
                name = program.module("keras")
                new = constructor(optimizer, name)
                if isinstance(vars(target.model)[attribute], keras.optimizers.LossScaleOptimizer):
                    new = f"{name}.optimizers.LossScaleOptimizer({new})"
                program.before_fit(f"{program.model}.{attribute} = {new}")
            else:
                rate = keras_private.learning_rate_of(optimizer)
                new = constructor(rate, program.module("keras") if callable(rate) else "")
                remark = "  # in the place of the rate that it was made with"
                program.before_fit(f"{program.model}.{attribute}.learning_rate = {new}{remark}")
        edits.step_is_stale = True


def keras_object(value: Any, module: Any) -> Any:
    """The Keras object that a knob's value stands for. A number stays a number."""
    if isinstance(value, str):
        names = {specs.snake_case(name): name for name in specs.INITIALIZERS}
        name = (names | {name.lower(): name for name in specs.OPTIMIZERS})[value]
        if not hasattr(module, name):
            raise WorkloadError(
                f"Keras {keras.__version__} has no {name}. Choose another, or update Keras."
            )
        return getattr(module, name)()
    if not isinstance(value, dict):
        return value
    try:
        with keras.saving.custom_object_scope(_as_registered(own_classes.restored(value), value)):
            # Keras changes what it is given.
            return module.deserialize(json.loads(json.dumps({**value, "code": None})))
    except (TypeError, ValueError) as error:
        reason = (
            str(error).rpartition("Exception encountered: ")[2].partition(" Full object config")[0]
        )
        raise WorkloadError(
            f"Keras cannot make a {value['class_name']}: {reason} Check its arguments."
        ) from None


def _as_registered(classes: dict[str, type], spec: dict[str, Any]) -> dict[str, type]:
    """Also under the names that `register_keras_serializable` gave them, such as "Custom>WarmUp"."""
    registered = re.findall(r"'([^']*>(\w+))'", repr(spec))
    return classes | {whole: classes[name] for whole, name in registered if name in classes}


def replace_optimizer(model: ModelLike, attribute: str, new: Any) -> None:
    scaled = isinstance(vars(model)[attribute], keras.optimizers.LossScaleOptimizer)
    keras_private.set_attribute(
        model, attribute, keras.optimizers.LossScaleOptimizer(new) if scaled else new
    )


def changed_optimizer(old: Any, config: Config, accumulate: int | None) -> Any:
    """`old`, changed in place if it can be; else a new one."""
    new, rate = old, keras_object(config.learning_rate, keras.optimizers.schedules)
    if config.optimizer:
        new = keras_object(config.optimizer, keras.optimizers)
        if isinstance(config.optimizer, str):  # the other knobs stay as written
            rate = keras_private.learning_rate_of(old) if rate is None else rate
            accumulate = accumulate or old.gradient_accumulation_steps
    steps = (
        new.gradient_accumulation_steps
        if accumulate is None
        else accumulate
        if accumulate > 1
        else None
    )
    from_schedule = isinstance(rate, float) and callable(keras_private.learning_rate_of(new))
    if from_schedule or (new.built and steps != new.gradient_accumulation_steps):
        new = keras_private.unbuilt_copy(
            new, keras_private.learning_rate_of(new) if rate is None else rate
        )
    elif rate is not None:
        new.learning_rate = rate
    new.gradient_accumulation_steps = steps
    return new
