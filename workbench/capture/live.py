"""Take a snapshot of a model and the arguments of its `fit`."""

import ast
import functools
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workbench.capture import archive, blame
from workbench.capture.arguments import (
    all_callbacks,
    check_model,
    for_reading,
    named_arguments,
    schedule_arguments,
    training_arguments,
    validation_arguments,
)
from workbench.capture.building import build
from workbench.capture.describe import (
    current_globals,
    describe,
    keras_name,
    parameters_of,
    weight_devices,
)
from workbench.capture.generators import GeneratorCall
from workbench.capture.loops.step_model import StepModel
from workbench.capture.origins import LoopLines, Site, definition
from workbench.capture.pickling import on_their_devices
from workbench.capture.reading import read_origins
from workbench.capture.stages import Stage
from workbench.capture.state import load_state, state_of
from workbench.capture.training_objects import (
    CALLBACKS,
    DATA,
    MODEL,
    TrainingObjects,
    default_summary,
)
from workbench.capture.watching import watched_origins
from workbench.capture.weights import weights_digest
from workbench.capture.workload import KnobFacts, Workload
from workbench.compat import keras_private, tensorflow_private
from workbench.compat.traces import AsTraced
from workbench.config import changed
from workbench.errors import WorkloadError


@dataclass(frozen=True)
class Caught:
    """A training that the user's own code was about to start."""

    model: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    remarks: Sequence[str] = ()
    left_out: dict[str, str] = field(default_factory=dict)
    loop: tuple[Site, LoopLines, ast.stmt] | None = None


ReadKnobs = Callable[[Any, Mapping[str, Any]], KnobFacts]
_model_ids: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_data_functions: dict[Path, Callable[[], Any]] = {}


def capture(
    folder: Path,
    training: Caught,
    read_knobs: ReadKnobs,
    script: Path | None = None,
    typed_cell: str = "",
) -> Workload:
    """`script` or `typed_cell` is the code that was run up to the training, unless the user handed it over."""
    model, is_loop = training.model, isinstance(training.model, StepModel)
    if not is_loop:
        check_model(model)
    named = named_arguments(training.args, training.kwargs, model) | (
        {"verbose": 0} if is_loop else {}
    )
    arguments = training_arguments(named)
    further = [where[0] for core in model.cores if (where := definition(core))] if is_loop else []
    site, lines, node = training.loop or (None, None, None)
    if script:
        sites = filter(None, [site, lines.data if lines else None])
        origins = watched_origins(model, str(script), [*further, *(each.file for each in sites)])
    else:
        at = (site, node, lines.data) if site and lines and node else None
        origins, arguments["x"] = read_origins(model, arguments["x"], further, at)
    origins = replace(
        origins, fit=site or origins.fit, loop=lines, typed_cell=typed_cell, keras=keras_name(model)
    )
    name = script.name if script else model.name
    # Separate parts, because only the model may be restored within a strategy's scope.
    with blame.in_a_loop(is_loop):
        archive.write(
            folder, {"model": model, "data": arguments, "schedule": schedule_arguments(named)}
        )
    left_behind, validation = {}, None
    try:
        archive.write(folder, {"validation": (validation := validation_arguments(named))})
    except (WorkloadError, TypeError, ValueError) as error:
        # Bursts need neither validation data nor callbacks.
        left_behind["validation"], validation = str(error), None
    description = describe(
        name, model, read_knobs(model, for_reading(arguments, named, validation)), named
    )
    workload = Workload(
        folder,
        description,
        calls_own_fit=is_loop or not (script or typed_cell),
        origins=origins,
        left_behind=left_behind,
        left_out=training.left_out,
        remarks=(*training.remarks, *_as_traced(arguments["x"])),
        model_id=_model_ids.setdefault(model, uuid.uuid4().hex),
    )
    try:
        # A callback that refers to the model, a layer or the optimizer gets the worker's copy of it
        # when restored.
        archive.write(
            folder,
            {"callbacks": all_callbacks(named.get("callbacks"))},
            keras_private.parts_of(model),
        )
    except (WorkloadError, TypeError) as error:
        workload.left_behind["callbacks"] = str(error)
    if script and description.capabilities.offers("fit"):
        _store_for_training(workload, model, named)
    workload.store()
    return workload


def _as_traced(x: Any) -> list[str]:
    stages = (
        [stage for stage in x.walk() if isinstance(stage.function, AsTraced)]
        if isinstance(x, Stage)
        else []
    )
    return [
        f"The {stage.name} reads a value that has changed since the pipeline was built. It runs as"
        " it was traced then, as in your own fit, and knobs cannot rewrite it."
        for stage in stages
    ]


def _store_for_training(workload: Workload, model: Any, named: Mapping[str, Any]) -> None:
    """A script's objects end with this process.

    Live ones are stored when a training starts, as they are then.
    """
    objects = TrainingObjects.of(workload.folder, model, named, workload.left_behind)
    objects.parts[DATA]["summary"] = default_summary(tensorflow_private.summary_defaults())
    if "callbacks" not in workload.left_behind:
        objects.parts[CALLBACKS] = all_callbacks(named.get("callbacks"))
    objects.store()


def with_model(workload: Workload, model: Any, values: Mapping[str, Any]) -> Workload:
    """Put the model into the snapshot as it is now.

    `values` are those of the knobs that can be read from it.
    """
    check_model(model)
    if workload.from_functions:  # a model that a function builds may not be picklable
        archive.write(workload.folder, {"state": state_of(model, None)})
    else:
        archive.write(workload.folder, {"model": model})
    # Where the code trains stays as it was: a copy that we restored is under no strategy, and may
    # be on the CPU.
    placement = {
        name: getattr(workload.description.written, name)
        for name in ("strategy", "replicas", "device")
    }
    written = changed(workload.description.written, **{**values, **placement})
    # A copy that was restored with the GPUs hidden has all its variables on the CPU, where workers
    # must not keep them.
    is_spread = workload.description.is_spread and (
        workload.from_functions or len(weight_devices(model)) > 1
    )
    description = replace(
        workload.description,
        written=written,
        parameters=parameters_of(model),
        is_spread=is_spread,
        weights=weights_digest(model),
    )
    renewed = replace(workload, description=description)
    renewed.store()
    return renewed


def restore_callbacks(workload: Workload, model: Any) -> list[Any]:
    if workload.from_functions:
        return all_callbacks(built_arguments(workload.folder).get("callbacks"))
    return list(archive.read(workload.folder, "callbacks", keras_private.parts_of(model)))


def restore_schedule(workload: Workload) -> dict[str, Any]:
    if workload.from_functions:
        return schedule_arguments(built_arguments(workload.folder))
    return dict(archive.read(workload.folder, "schedule"))


def capture_functions(
    folder: Path, build_model: Callable[[], Any], build_data: Callable[[], Any]
) -> TrainingObjects:
    archive.write(folder, {"globals": current_globals()})
    objects = TrainingObjects(folder, {MODEL: (build_model, build_data)})
    store_functions(objects)
    return objects


def store_functions(objects: TrainingObjects) -> None:
    build_model, build_data = objects.parts[MODEL]
    archive.write(objects.folder, {"model": build_model, "data": build_data})
    objects.known = objects.store()


def restore_model(folder: Path, from_functions: bool) -> Any:
    model = archive.read(folder, "model")
    return built_model(folder, model) if from_functions else model


def built_model(folder: Path, build_model: Callable[[], Any]) -> Any:
    model = build_model()
    check_model(model)
    if has_state(folder):
        load_state(model, archive.read(folder, "state"), lambda: _batch_spec(folder))
    return model


def has_state(folder: Path) -> bool:
    """Whether `with_model` has saved weights for the model that a function builds."""
    return (folder / "state").exists()


def restore_as_placed(workload: Workload) -> Any:
    """The model under no knob, with its variables on the devices that the user's code chose."""
    with on_their_devices(workload.description.is_spread):
        return restore_model(workload.folder, workload.from_functions)


def restore_trainable(workload: Workload, objects: TrainingObjects) -> Any:
    """As `restore_as_placed`.

    A script's model goes into `objects`, so that its data and callbacks can join it.
    """
    if workload.from_functions or not (workload.folder / MODEL).exists():
        return restore_as_placed(workload)
    with on_their_devices(workload.description.is_spread):
        objects.restore(MODEL)
    return objects.parts[MODEL]


def _batch_spec(folder: Path) -> Any:
    arguments = restore_arguments(folder, from_functions=True)
    x = arguments["x"]
    x = build(x) if isinstance(x, Stage) else x.start() if isinstance(x, GeneratorCall) else x
    return keras_private.batches({**arguments, "x": x}).element_spec


def restore_arguments(folder: Path, from_functions: bool) -> dict[str, Any]:
    return (
        training_arguments(built_arguments(folder))
        if from_functions
        else dict(archive.read(folder, "data"))
    )


def restore_validation(workload: Workload) -> dict[str, Any] | None:
    if workload.from_functions:
        return validation_arguments(built_arguments(workload.folder))
    return (
        None
        if "validation" in workload.left_behind
        else archive.read(workload.folder, "validation")
    )


def use_data_function(folder: Path, build_data: Callable[[], Any]) -> None:
    """Have `built_arguments` call this copy of the user's function."""
    _data_functions[folder] = build_data


@functools.cache
def built_arguments(folder: Path) -> dict[str, Any]:
    """The arguments of fit, as the user's `build_data` gives them."""
    data = (_data_functions.get(folder) or archive.read(folder, "data"))()
    if isinstance(data, dict):
        return named_arguments((), data)
    return named_arguments(data if isinstance(data, tuple) else (data,), {})
