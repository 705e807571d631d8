"""TensorBoard on a folder of traces, on loopback."""

import os
import sys
import threading
import urllib.parse
from pathlib import Path
from typing import Any

from workbench.compat import tensorboard_private
from workbench.config import Config
from workbench.errors import BadValueError
from workbench.measure.client import RunFailed, WorkerClient, start_worker
from workbench.measure.options import RunOptions
from workbench.questions.profile.calls import ServeTensorBoard


def frame_if_remote(address: str) -> Any:
    """TensorBoard's own frame for a notebook whose browser is on another machine. None for any other."""
    hub = os.environ.get("JUPYTERHUB_SERVICE_PREFIX")
    is_remote = hub or "google.colab" in sys.modules or "TENSORBOARD_PROXY_URL" in os.environ
    if not (is_remote and "ipykernel" in sys.modules):
        return None
    if hub:  # where jupyter-server-proxy serves a local port
        os.environ.setdefault("TENSORBOARD_PROXY_URL", f"{hub}proxy/%PORT%/#profile")
    return tensorboard_private.frame(urllib.parse.urlsplit(address).port or 80)


def show_if_remote(address: str) -> None:
    if frame := frame_if_remote(address):
        from IPython.display import display

        display(frame)


class TensorBoardServers:
    """One TensorBoard for each folder, until `close`."""

    def __init__(self) -> None:
        self._running: dict[Path, tuple[WorkerClient[str], str]] = {}
        self._lock = threading.Lock()

    def address(self, options: RunOptions, logdir: Path) -> str:
        if not any(logdir.glob("plugins/profile/*/*.xplane.pb")):
            raise BadValueError(f"There is no trace in {logdir}. Run profile first.")
        with self._lock:
            if logdir in self._running and not self._running[logdir][0].worker.is_alive():
                self._running.pop(logdir)[0].close()
            if logdir not in self._running:
                client = start_worker(ServeTensorBoard(logdir), options.workload.folder, Config(), options.limits)
                try:
                    self._running[logdir] = client, client.receive()
                except RunFailed as failed:
                    raise OSError(f"TensorBoard did not start. {failed}") from None
            return self._running[logdir][1]

    def close(self) -> None:
        with self._lock:
            while self._running:
                self._running.popitem()[1][0].close()
