"""What every entry point of a worker shares: its request, its line to the kernel, and failure as a result."""

import functools
import pickle
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import keras

from workbench.capture.building import keep_files_in
from workbench.capture.workload import Workload
from workbench.protocol.messages import Channel, Request
from workbench.worker import explain


class Job:
    def __init__(self, channel: Channel, request: Request) -> None:
        self._channel, self.folder = channel, channel.folder
        self.workload, self.config = Workload.open(request.workload), request.config
        self.follows = False  # True in the tasks of a cluster but its chief, whose messages alone count
        self._sending = threading.Lock()

    def take(self, request: Request) -> None:
        self.config = request.config
        keras.saving.get_custom_objects().update(pickle.loads(request.classes) if request.classes else {})

    def send(self, message: object) -> None:
        if not self.follows:
            self.report(message)

    def report(self, message: object) -> None:
        """Send, from any task and any thread."""
        with self._sending:
            self._channel.send(pickle.dumps(message))

    def pause(self, message: object) -> Any:
        """Send, and freeze until the kernel resumes this worker. Returns what it then says, if anything."""
        answer = None if self.follows else self._channel.pause(pickle.dumps(message))
        return pickle.loads(answer) if answer else None


def entry(work: Callable[..., object]) -> Callable[[Channel, bytes], None]:
    """Make an entry point of `work(job, **options)`. Its result, or its failure, is the last message."""

    @functools.wraps(work)
    def main(channel: Channel, payload: bytes) -> None:
        request: Request = pickle.loads(payload)
        warnings.simplefilter("ignore")
        keras.config.disable_traceback_filtering()  # the frames tell which layer failed
        keep_files_in(channel.folder)
        job = Job(channel, request)
        try:
            job.workload.surroundings.enter()
            job.take(request)
            job.send(work(job, **request.options))
        except (Exception, SystemExit) as error:  # noqa: BLE001 - a burst that fails is a result
            failure = explain.failure(error, job.config, job.workload.origins)
            time.sleep(0.5 * failure.lost)  # the roll call can name the task that was lost
            job.report(failure)
            return
        if job.follows:
            threading.Event().wait()  # the chief may still need this task, and ends it

    return main
