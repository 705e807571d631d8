"""Where every worker starts: run the handler of the call, and send its reply or its failure."""

import contextlib
import os
import pickle
import sys
import time
import warnings
from typing import NoReturn

import keras

from workbench.capture.building import keep_files_in
from workbench.capture.origins import Origins
from workbench.compat import keras_2, tensorflow_private
from workbench.dry_run.refusals import refusal_without_view
from workbench.errors import WorkloadError
from workbench.protocol.entry_point import Request
from workbench.protocol.job import Channel, Job
from workbench.protocol.messages import Failure
from workbench.sandbox.files import Files
from workbench.worker import dry_running, explain, intake  # noqa: F401 - for their handlers
from workbench.worker.setup import take_request
from workbench.worker.timing import burst  # noqa: F401 - likewise


def main(channel: Channel, payload: bytes) -> None:
    request: Request = pickle.loads(payload)
    call = request.call
    origins = Origins()

    def stop(action: str) -> NoReturn:
        job.report_end(Failure("failed", refusal_without_view(action, files.no_view)))
        os._exit(1)

    files = Files(channel.folder, request.snapshot, request.files, stop)
    job: Job[object, object] = Job(channel, request.snapshot, request.config, files)
    try:
        # Import it before the user's folders are on the path, where they could shadow a library.
        work = call.find_handler()
        keras.config.disable_traceback_filtering()  # the frames tell which layer failed
        keep_files_in(channel.folder)
        with contextlib.suppress(WorkloadError):  # the doctor reports a private name that is gone
            tensorflow_private.keep_autograph_files_in(channel.folder)
        if call.needs_snapshot:
            warnings.simplefilter("ignore")
            origins = job.workload.origins
            job.workload.environment.enter(lambda: call.protect_files(files))
            if keras_2.is_selected():
                keras_2.select()
            take_request(job, request)
        job.send(work(job, call))
    except (Exception, SystemExit) as error:  # a call that fails is a result
        if isinstance(error, SystemExit) and not call.needs_snapshot:
            # A script refused its arguments; the kernel reports its exit status and its last line.
            raise
        failure = explain.failure(error, job.config, origins)
        if failure.lost:
            # Give the rendezvous time to notice the lost task, since it can name it.
            time.sleep(0.5)
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()  # the kernel reads the log now
        job.report_end(failure)
        return
    if job.is_follower:
        job.wait_until_ended()  # the chief may still need this task
