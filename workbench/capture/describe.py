"""Read the knobs' values from a model and its data: the user's own in the kernel, the effective ones in a worker."""

import contextlib
import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from workbench.capture.generators import GeneratorCall
from workbench.capture.stages import AUTOTUNE, Stage, batch_stages, last_prefetch
from workbench.capture.workload import Description, GlobalSettings
from workbench.compat import keras_private, tensorflow_private
from workbench.config import Config, specs
from workbench.config.knobs import KNOBS

POOLED_ALLOCATOR = "TF_CPU_ALLOCATOR_USE_BFC"


def describe(name: str, model: Any, arguments: Mapping[str, Any], epochs: object) -> Description:
    unavailable = data_obstacles(arguments["x"])
    if obstacle := xla_obstacle(model):
        unavailable["xla"] = obstacle
    return Description(
        name=name,
        parameters=parameters_of(model),
        written=Config(**model_settings(model), **data_settings(arguments)),
        unavailable=unavailable,
        gpus=[
            tf.config.experimental.get_device_details(gpu).get("device_name", "GPU")
            for gpu in tf.config.list_physical_devices("GPU")
        ],
        settings=current_globals(),
        epochs=int(epochs) if isinstance(epochs, numbers.Integral) and int(epochs) > 0 else None,
    )


def parameters_of(model: Any) -> int | None:
    return sum(math.prod(weight.shape) for weight in model.weights) or None


def current_globals() -> GlobalSettings:
    pools = tf.config.threading
    return GlobalSettings(
        policy=keras.config.dtype_policy().name,
        floatx=keras.config.floatx(),
        image_data_format=keras.config.image_data_format(),
        seed=tensorflow_private.global_seed(),
        deterministic=tensorflow_private.ops_are_deterministic(),
        eager=tf.config.functions_run_eagerly(),
        threads=(pools.get_intra_op_parallelism_threads(), pools.get_inter_op_parallelism_threads()),
    )


def precision_of(model: Any) -> str | None:
    policies = {layer.dtype_policy.name for layer in keras_private.all_layers(model)}
    return next((str(name) for name in reversed(KNOBS["precision"].choices) if name in policies), None)


def model_settings(model: Any) -> dict[str, Any]:
    replicas = model.distribute_strategy.num_replicas_in_sync
    devices = [device for weight in model.weights[:1] for device in tensorflow_private.variable_devices(weight.value)]
    return {
        "precision": precision_of(model),
        "xla": bool(model.jit_compile),
        "steps_per_execution": model.steps_per_execution,
        "strategy": "mirrored" if replicas > 1 else "single",
        "replicas": replicas,
        "threads": tf.config.threading.get_intra_op_parallelism_threads() or None,
        "allocator": "pooled" if os.environ.get(POOLED_ALLOCATOR, "").lower() in {"1", "true"} else "system",
        "device": devices[0].rpartition("device:")[2] if len(devices) == 1 else None,
        **_optimizer_settings(model),
    }


def optimizers_of(model: Any) -> dict[str, Any]:
    """By attribute, without loss scaling. A model with optimizers of its own comes with an unused default one."""
    attributes = keras_private.optimizer_attributes(model)
    found = {name: getattr(value, "inner_optimizer", value) for name, value in attributes.items()}
    unused = len(found) > 1 and type(found.get("optimizer")) is keras.optimizers.RMSprop
    return {name: value for name, value in found.items() if not (unused and name == "optimizer")}


def _optimizer_settings(model: Any) -> dict[str, Any]:
    for optimizer in optimizers_of(model).values():
        name, rate = type(optimizer).__name__, keras_private.learning_rate_of(optimizer)
        if callable(rate):
            schedule, rate = rate, {"class_name": getattr(rate, "__name__", type(rate).__name__)}
            with contextlib.suppress(Exception):  # its get_config is missing, or fails
                rate = specs.spec_of(schedule, "LearningRateSchedule") or rate
        return {
            "optimizer": name if name in specs.OPTIMIZERS else {"class_name": name},
            "learning_rate": rate if isinstance(rate, dict) or 0 < (rate or 0) < math.inf else None,
            "accumulate": optimizer.gradient_accumulation_steps or 1,
        }
    return {}


def data_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    x = arguments["x"]
    if isinstance(x, Stage):
        sizes = {stage.arguments["batch_size"] for stage in batch_stages(x)}
        calls = [stage.arguments.get("num_parallel_calls") for stage in x.walk() if stage.kind == "map"]
        prefetch = last_prefetch(x)
        return {
            "batch_size": sizes.pop() if len(sizes) == 1 else None,
            "prefetch": prefetch.arguments["buffer_size"] if prefetch else None,
            "parallel_map": None if not calls or None in calls or len(set(calls)) > 1 else calls[0],
            "cache": any(stage.kind == "cache" for stage in x.walk()),
        }
    if isinstance(x, keras.utils.PyDataset):
        size = getattr(x, "batch_size", None)
        return {
            "batch_size": size if isinstance(size, int) and size > 0 else None,
            "parallel_map": max(1, x.workers),
            "prefetch": x.max_queue_size if x.workers > 1 else AUTOTUNE,
        }
    if isinstance(x, GeneratorCall):
        return {"prefetch": AUTOTUNE}
    steps = arguments.get("steps_per_epoch")
    default = math.ceil(training_rows(arguments) / steps) if steps else 32
    return {"batch_size": arguments.get("batch_size", default), "prefetch": AUTOTUNE}


def training_rows(arguments: Mapping[str, Any]) -> int:
    rows = next(array for array in keras.tree.flatten(arguments["x"]) if array is not None).shape[0]
    return max(1, math.floor(rows * (1 - float(arguments.get("validation_split", 0)))))


def data_obstacles(x: Any) -> dict[str, str]:
    """The knobs that cannot act on this kind of data, each with the reason."""
    if isinstance(x, Stage):
        has_map = any(stage.kind == "map" for stage in x.walk())
        return {} if has_map else {"parallel_map": "the pipeline has no map stage"}
    if isinstance(x, keras.utils.PyDataset):
        obstacles = {"cache": "a PyDataset may give other batches in each epoch"}
        if not isinstance(getattr(x, "batch_size", None), int):
            obstacles["batch_size"] = "the PyDataset has no batch_size attribute to set"
        return obstacles
    if isinstance(x, GeneratorCall):
        reason = "a generator makes its own batches; wrap it in tf.data.Dataset.from_generator"
        return dict.fromkeys(("batch_size", "prefetch", "parallel_map", "cache"), reason)
    return {
        "prefetch": "Keras prefetches arrays by itself",
        "parallel_map": "arrays have no map stage",
        "cache": "arrays are in memory already",
    }


def xla_obstacle(model: Any) -> str | None:
    blocking = [f"`{layer.name}`" for layer in keras_private.all_layers(model) if not layer.supports_jit]
    if blocking:
        more = f" and {len(blocking) - 3} more" if len(blocking) > 3 else ""
        return f"XLA cannot compile the layer{'s' * (len(blocking) > 1)} {', '.join(blocking[:3])}{more}"
    if model.run_eagerly or tf.config.functions_run_eagerly():
        return "the model runs eagerly"
    if tensorflow_private.ops_are_deterministic():
        return "Keras turns XLA off while operations are deterministic"
    return None
