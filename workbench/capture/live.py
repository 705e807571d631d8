"""Take a snapshot of a model and the arguments of its `fit`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.capture import archive
from workbench.capture.arguments import check_model, named_arguments, training_arguments
from workbench.capture.describe import current_globals, describe
from workbench.capture.workload import Workload


def capture(
    folder: Path,
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    name: str | None = None,
    calls_own_fit: bool = True,
) -> Workload:
    check_model(model)
    arguments = training_arguments(named_arguments(args, kwargs))
    workload = Workload(folder, describe(name or model.name, model, arguments), calls_own_fit=calls_own_fit)
    # Apart, because only the model's variables belong in a strategy's scope.
    archive.write(folder, {"model": model, "data": arguments})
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
    stored = archive.read(folder, "data")
    if not from_functions:
        return dict(stored)
    data = stored()
    if isinstance(data, dict):
        return training_arguments(named_arguments((), data))
    return training_arguments(named_arguments(data if isinstance(data, tuple) else (data,), {}))
