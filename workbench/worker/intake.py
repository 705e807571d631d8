"""Entry points that write the snapshot, by running the user's script or functions once, or with trained weights."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NoReturn

from workbench.capture import archive
from workbench.capture.arguments import for_reading, validation_arguments
from workbench.capture.backend import check_backend
from workbench.capture.describe import describe, keras_name
from workbench.capture.interception import Interception
from workbench.capture.live import (
    Caught,
    built_arguments,
    capture,
    restore_arguments,
    restore_as_placed,
    restore_model,
    with_model,
)
from workbench.capture.origins import Origins
from workbench.capture.script import run_to_training
from workbench.capture.state import load_state
from workbench.capture.watching import watch, watched_origins
from workbench.capture.workload import ProcessEnvironment, Workload
from workbench.compat import keras_2, versions
from workbench.errors import WorkloadError
from workbench.protocol.calls import CaptureFunctions, CaptureScript, ListMissingNames, StoredState, StoreState
from workbench.protocol.job import Job
from workbench.worker import devices, explain
from workbench.worker.knobs import model_values, read_knobs


def _enter(environment: ProcessEnvironment) -> None:
    environment.enter()
    os.environ["MPLBACKEND"] = "agg"  # a window would wait for a click
    devices.allow_memory_growth()
    if keras_2.is_selected():
        keras_2.select()
    keras_2.select_when_set()


@contextlib.contextmanager
def _running_users_code(failed: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except WorkloadError:
        raise
    except Exception as error:
        if explain.is_internal(error) or explain.out_of_memory(error):
            raise
        raise WorkloadError(f"{failed} {explain.located(error)} {remedy}".strip()) from error


@CaptureScript.handler
def capture_script(job: Job[Workload], call: CaptureScript) -> NoReturn:
    def end(find: Callable[[], Caught]) -> NoReturn:
        try:
            interception.close()
            check_backend()
            job.send(capture(job.snapshot, find(), read_knobs, call.script))
        except Exception as error:  # noqa: BLE001 - raising it would let the script catch it
            job.report_end(explain.failure(error, job.config, Origins()))
        os._exit(0)

    _enter(call.environment)
    interception = Interception(call.fit_index, call.skip_earlier, end)
    with _running_users_code(f"{call.script.name} failed before its fit.", "Fix this error and run again."):
        run_to_training(call.script, call.args, interception)


@CaptureFunctions.handler
def capture_functions(job: Job[Workload], call: CaptureFunctions) -> Workload:
    folder = job.snapshot
    _enter(call.environment)
    watch()
    with _running_users_code("build_model failed."):
        settings = archive.read(folder, "globals")
        devices.choose_gpus(settings)
        devices.apply_globals(settings)
        model = restore_model(folder, from_functions=True)
    with _running_users_code("build_data failed."):
        arguments = restore_arguments(folder, from_functions=True)
        named = built_arguments(folder)
        try:
            validation = validation_arguments(named)
        except (WorkloadError, TypeError, ValueError):  # a question that needs it will say so
            validation = None
        description = describe(model.name, model, read_knobs(model, for_reading(arguments, named, validation)), named)
    # Each worker starts from the kernel's settings, as this one did; only threads and GPUs must be known ahead.
    built = description.settings
    settings = replace(settings, threads=max(settings.threads, built.threads), visible_gpus=built.visible_gpus)
    description, origins = (
        replace(description, settings=settings),
        replace(watched_origins(model), keras=keras_name(model)),
    )
    workload = Workload(folder, description, from_functions=True, environment=call.environment, origins=origins)
    workload.store()
    return workload


@ListMissingNames.handler
def list_missing_names(_job: Job[list[str]], _call: ListMissingNames) -> list[str]:
    return versions.missing


@StoreState.handler
def store_state(job: Job[StoredState], call: StoreState) -> StoredState:
    workload = job.workload
    devices.choose_gpus(workload.description.settings)
    devices.apply_globals(workload.description.settings)
    model = restore_as_placed(workload)
    problems = load_state(model, call.state)
    return StoredState(with_model(workload, model, model_values(model)), problems)
