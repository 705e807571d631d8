"""Take a snapshot of a model and the arguments of its `fit`."""

import contextlib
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
from workbench.capture.origins import FoundLoop, definition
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
    loop: FoundLoop | None = None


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
    """Write the snapshot.

    `script` or `typed_cell` is the code that ran up to the training, unless it was handed over.
    """
    model = training.model
    named = named_arguments(training.args, training.kwargs, model)
    calls_own_fit = not (script or typed_cell)
    further_files = []
    wording: Any = contextlib.nullcontext()
    if isinstance(model, StepModel):
        named["verbose"] = 0
        calls_own_fit = True
        further_files = [file for file, _ in filter(None, map(definition, model.cores))]
        wording = blame.in_a_loop()
    else:
        check_model(model)
    arguments = training_arguments(named)
    if script:
        origins = watched_origins(model, str(script), further_files, training.loop)
    else:
        origins, arguments["x"] = read_origins(model, arguments["x"], further_files, training.loop)
    origins.typed_cell = typed_cell
    origins.keras = keras_name(model)
    if training.loop:
        origins.fit = training.loop.header
        origins.loop = training.loop.lines
    # The parts are apart because only the model may be restored within a strategy's scope.
    parts = {"model": model, "data": arguments, "schedule": schedule_arguments(named)}
    with wording:
        archive.write(folder, parts)
    left_behind = {}  # bursts need neither validation data nor callbacks
    try:
        validation = validation_arguments(named)
        archive.write(folder, {"validation": validation})
    except (WorkloadError, TypeError, ValueError) as error:
        validation = None
        left_behind["validation"] = str(error)
    knobs = read_knobs(model, for_reading(arguments, named, validation))
    workload = Workload(
        folder,
        describe(script.name if script else model.name, model, knobs, named),
        calls_own_fit=calls_own_fit,
        origins=origins,
        left_behind=left_behind,
        left_out=training.left_out,
        remarks=(*training.remarks, *_remarks_on_traces(arguments["x"])),
        model_id=_model_ids.setdefault(model, uuid.uuid4().hex),
    )
    try:
        callbacks = all_callbacks(named.get("callbacks"))
        # A callback that refers to the model, a layer or the optimizer gets the worker's copy.
        archive.write(folder, {"callbacks": callbacks}, keras_private.parts_of(model))
    except (WorkloadError, TypeError) as error:
        left_behind["callbacks"] = str(error)
    if script and workload.capabilities.offers("fit"):
        # A script's objects end with this process. Live ones are stored when a training starts.
        objects = TrainingObjects.of(folder, model, named, left_behind)
        objects.parts[DATA]["summary"] = default_summary(tensorflow_private.summary_defaults())
        if "callbacks" not in left_behind:
            objects.parts[CALLBACKS] = callbacks
        objects.store()
    workload.store()
    return workload


def _remarks_on_traces(x: Any) -> list[str]:
    if not isinstance(x, Stage):
        return []
    return [
        f"The {stage.name} reads a value that has changed since the pipeline was built. It runs as"
        " it was traced then, as in your own fit, and knobs cannot rewrite it."
        for stage in x.walk()
        if isinstance(stage.function, AsTraced)
    ]


def with_model(workload: Workload, model: Any, values: Mapping[str, Any]) -> Workload:
    """Put the model into the snapshot as it is now.

    `values` are those of the knobs that can be read from it. They leave out where it trains, since
    a copy that we restored is under no strategy, and may be on the CPU.
    """
    check_model(model)
    if workload.from_functions:  # a model that a function builds may not be picklable
        archive.write(workload.folder, {"state": state_of(model, None)})
    else:
        archive.write(workload.folder, {"model": model})
    before = workload.description
    # A copy that was restored with the GPUs hidden has all its variables on the CPU, where workers
    # must not keep them.
    has_own_devices = workload.from_functions or len(weight_devices(model)) > 1
    description = replace(
        before,
        written=changed(before.written, **values),
        parameters=parameters_of(model),
        is_spread=before.is_spread and has_own_devices,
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
    """Return whether `with_model` has saved weights for the model that a function builds."""
    return (folder / "state").exists()


def restore_as_placed(workload: Workload) -> Any:
    """Return the model under no knob, with its variables where the user's code put them."""
    with on_their_devices(workload.description.is_spread):
        return restore_model(workload.folder, workload.from_functions)


def restore_trainable(workload: Workload, objects: TrainingObjects) -> Any:
    """Return the model as `restore_as_placed` does.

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
    if isinstance(x, Stage):
        arguments["x"] = build(x)
    elif isinstance(x, GeneratorCall):
        arguments["x"] = x.start()
    return keras_private.batches(arguments).element_spec


def restore_arguments(folder: Path, from_functions: bool) -> dict[str, Any]:
    if from_functions:
        return training_arguments(built_arguments(folder))
    return dict(archive.read(folder, "data"))


def restore_validation(workload: Workload) -> dict[str, Any] | None:
    if workload.from_functions:
        return validation_arguments(built_arguments(workload.folder))
    if "validation" in workload.left_behind:
        return None
    validation: dict[str, Any] | None = archive.read(workload.folder, "validation")
    return validation


def use_data_function(folder: Path, build_data: Callable[[], Any]) -> None:
    """Have `built_arguments` call this copy of the user's function."""
    _data_functions[folder] = build_data


@functools.cache
def built_arguments(folder: Path) -> dict[str, Any]:
    """Return the arguments of fit, as the user's `build_data` gives them."""
    build_data = _data_functions.get(folder) or archive.read(folder, "data")
    data = build_data()
    if isinstance(data, dict):
        return named_arguments((), data)
    return named_arguments(data if isinstance(data, tuple) else (data,), {})
