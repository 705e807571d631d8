"""TensorBoard on a folder of traces, on loopback and behind a secret."""

import html
import os
import sys
import threading
import urllib.parse
from pathlib import Path
from typing import Any

from workbench.config import Config
from workbench.errors import BadValueError
from workbench.measure.client import RunFailed, WorkerClient, start_worker
from workbench.measure.options import RunOptions
from workbench.questions.profile.calls import TRACES, ServeTensorBoard

_HEIGHT = 800
# Colab's browser side tells where it has tunnelled a port.
_IN_COLAB = """
google.colab.kernel.proxyPort({port}, {{cache: true}}).then((base) => {{
    const frame = document.createElement("iframe");
    frame.src = new URL("{path}?tensorboardColab=true#profile", base);
    Object.assign(frame.style, {{width: "100%", height: "{height}px", border: 0}});
    document.body.appendChild(frame);
}});
"""


def frame_if_remote(address: str) -> Any:
    """Return a frame with TensorBoard if the notebook's browser is on another machine."""
    if "ipykernel" not in sys.modules:
        return None
    from IPython.display import IFrame, Javascript

    local = urllib.parse.urlsplit(address)
    if "google.colab" in sys.modules:
        return Javascript(
            _IN_COLAB.format(port=local.port, path=local.path.lstrip("/"), height=_HEIGHT)
        )
    proxy = os.environ.get("TENSORBOARD_PROXY_URL")
    hub = os.environ.get("JUPYTERHUB_SERVICE_PREFIX")
    if hub and not proxy:
        proxy = f"{hub}proxy/%PORT%/"  # where jupyter-server-proxy serves a local port
    if not proxy:
        return None
    remote = urllib.parse.urlsplit(proxy.replace("%PORT%", str(local.port)))
    remote = remote._replace(path=remote.path.rstrip("/") + local.path, fragment=local.fragment)
    return IFrame(html.escape(remote.geturl()), "100%", _HEIGHT)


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
        if not any(logdir.glob(TRACES)):
            raise BadValueError(f"There is no trace in {logdir}. Run profile first.")
        with self._lock:
            if logdir in self._running:
                client, address = self._running[logdir]
                if client.worker.is_alive():
                    return address
                client.close()
                del self._running[logdir]
            call = ServeTensorBoard(logdir)
            client = start_worker(call, options.workload.folder, Config(), options.limits)
            try:
                address = client.receive()
            except RunFailed as failed:
                raise OSError(f"TensorBoard did not start. {failed}") from None
            self._running[logdir] = client, address
            return address

    def close(self) -> None:
        with self._lock:
            for client, _ in self._running.values():
                client.close()
            self._running.clear()
