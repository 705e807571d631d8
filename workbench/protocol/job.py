"""A worker's side of a call: its workload, its Config, and its connection to the kernel."""

import functools
import pickle
import threading
from pathlib import Path
from typing import Generic, NoReturn, Protocol

from typing_extensions import TypeVar

from workbench.capture.workload import Workload
from workbench.config import Config
from workbench.protocol.messages import Failure, StillRunning
from workbench.sandbox.files import Files

Reply = TypeVar("Reply")  # all that the worker may send, its last message included
Command = TypeVar("Command", default=None)  # what the kernel may say when it resumes the worker


class Channel(Protocol):
    """A worker's connection to the kernel, as the runner provides it."""

    folder: Path

    def send(self, message: bytes) -> None: ...

    def pause(self, message: bytes) -> bytes: ...


class Job(Generic[Reply, Command]):
    def __init__(self, channel: Channel, snapshot: Path, config: Config, files: Files) -> None:
        self._channel = channel
        self.folder = channel.folder
        self.snapshot = snapshot
        self.config = config
        self.files = files
        # True in every task of a cluster but the chief. Only the chief's replies count.
        self.is_follower = False
        self._sending = threading.Lock()

    @functools.cached_property
    def workload(self) -> Workload:
        return Workload.open(self.snapshot)

    def send(self, reply: Reply) -> None:
        if not self.is_follower:
            self._send(reply)

    def pause(self, reply: Reply) -> Command | None:
        """Send the reply, and freeze until the kernel resumes this worker."""
        if self.is_follower:
            return None
        command = self._channel.pause(pickle.dumps(reply))
        return pickle.loads(command) if command else None

    def report_end(self, failure: Failure | None) -> None:
        """Tell the kernel how this job ended, from any task or thread.

        None tells a follower's kernel that the chief has finished.
        """
        self._send(failure)

    def report_place(self, running: StillRunning) -> None:
        """Tell the kernel, from any thread, where the script is. Only a capture expects this."""
        self._send(running)

    def wait_until_ended(self) -> NoReturn:
        while True:
            threading.Event().wait()

    def _send(self, message: object) -> None:
        with self._sending:
            self._channel.send(pickle.dumps(message))
