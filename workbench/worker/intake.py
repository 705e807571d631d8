"""Entry points that run the user's script or functions once, to learn what the workload is."""

import os
import pickle
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import keras

from workbench.capture import archive
from workbench.capture.building import keep_files_in
from workbench.capture.describe import describe
from workbench.capture.live import built_arguments, restore_arguments, restore_model
from workbench.capture.script import run_to_fit
from workbench.capture.watching import watch, watched_origins
from workbench.capture.workload import Surroundings, Workload
from workbench.errors import WorkloadError
from workbench.protocol.messages import Channel
from workbench.worker import devices, explain


def _finish(channel: Channel, outcome: Workload | Exception) -> NoReturn:
    if isinstance(outcome, Exception):
        outcome = WorkloadError(str(outcome))  # the user's own classes do not exist in the kernel
    channel.send(pickle.dumps(outcome))
    os._exit(0)


def _prepare(channel: Channel, surroundings: Surroundings) -> None:
    surroundings.enter()
    os.environ["MPLBACKEND"] = "agg"  # a window would wait for a click
    keep_files_in(channel.folder)
    devices.allow_memory_growth()
    keras.config.disable_traceback_filtering()


def take_script(channel: Channel, payload: bytes) -> None:
    script: Path
    args: Sequence[str]
    folder, surroundings, script, args, fit_index = pickle.loads(payload)
    _prepare(channel, surroundings)
    try:
        run_to_fit(script, args, fit_index, folder, lambda outcome: _finish(channel, outcome))
    except WorkloadError as error:
        _finish(channel, error)
    except Exception as error:  # noqa: BLE001 - the user's code can raise anything
        message = f"{script.name} failed before its fit. {explain.located(error)} Mend that, and try again."
        _finish(channel, WorkloadError(message))


def take_functions(channel: Channel, payload: bytes) -> None:
    folder, surroundings = pickle.loads(payload)
    _prepare(channel, surroundings)
    step = "build_model"
    watch()
    try:
        settings = archive.read(folder, "globals")
        devices.apply_globals(settings)
        model = restore_model(folder, from_functions=True)
        step = "build_data"
        arguments = restore_arguments(folder, from_functions=True)
        description = describe(model.name, model, arguments, built_arguments(folder).get("epochs"))
    except WorkloadError as error:
        _finish(channel, error)
    except Exception as error:  # noqa: BLE001 - the user's code can raise anything
        _finish(channel, WorkloadError(f"{step} failed. {explain.located(error)}"))
    # Each worker starts from the kernel's settings, as this one did; only the threads must be known ahead.
    settings = replace(settings, threads=max(settings.threads, description.settings.threads))
    description, origins = replace(description, settings=settings), watched_origins(model)
    workload = Workload(folder, description, from_functions=True, surroundings=surroundings, origins=origins)
    workload.store()
    _finish(channel, workload)
