"""Take a snapshot of a model and the arguments of its `fit`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.capture import archive
from workbench.capture.arguments import (
    check_model,
    named_arguments,
    own_callbacks,
    training_arguments,
    validation_arguments,
)
from workbench.capture.describe import current_globals, describe
from workbench.capture.reading import read_origins
from workbench.capture.watching import watched_origins
from workbench.capture.workload import Workload
from workbench.errors import WorkloadError


def capture(
    folder: Path,
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    script: Path | None = None,
) -> Workload:
    check_model(model)
    named = named_arguments(args, kwargs)
    arguments = training_arguments(named)
    if script:
        origins = watched_origins(model, str(script))
    else:
        origins, arguments["x"] = read_origins(model, arguments["x"])
    description = describe(script.name if script else model.name, model, arguments, named.get("epochs"))
    # Apart, because only the model's variables belong in a strategy's scope.
    archive.write(folder, {"model": model, "data": arguments})
    workload = Workload(folder, description, calls_own_fit=not script, origins=origins)
    for part, taken in (("validation", validation_arguments), ("callbacks", own_callbacks)):
        try:
            archive.write(folder, {part: taken(named)})
        except (WorkloadError, TypeError, ValueError) as error:  # bursts do without them
            workload.left_behind[part] = str(error)
    workload.store()
    return workload


def capture_functions(folder: Path, build_model: Callable[[], Any], build_data: Callable[[], Any]) -> None:
    archive.write(folder, {"model": build_model, "data": build_data, "globals": current_globals()})


def restore_model(folder: Path, from_functions: bool) -> Any:
    model = archive.read(folder, "model")
    if from_functions:
        model = model()
        check_model(model)
    return model


def restore_arguments(folder: Path, from_functions: bool) -> dict[str, Any]:
    return training_arguments(built_arguments(folder)) if from_functions else dict(archive.read(folder, "data"))


def restore_validation(workload: Workload) -> dict[str, Any] | None:
    if workload.from_functions:
        return validation_arguments(built_arguments(workload.folder))
    return None if "validation" in workload.left_behind else archive.read(workload.folder, "validation")


@functools.cache
def built_arguments(folder: Path) -> dict[str, Any]:
    """The arguments of fit, as the user's `build_data` gives them."""
    data = archive.read(folder, "data")()
    if isinstance(data, dict):
        return named_arguments((), data)
    return named_arguments(data if isinstance(data, tuple) else (data,), {})
