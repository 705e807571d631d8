"""`NetworkGuard`: a shortened model must never reach a registry or a database."""

import contextlib
import logging
import mmap
import os
import socket
import ssl
import stat
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from workbench.compat.hooks import Hooks
from workbench.sandbox import Stop, linux
from workbench.sandbox.programs import before_programs, is_of_a_pool

_logger = logging.getLogger(__name__)
# Keras and tf.data call the user's code from these files in order to read data.
_READERS = (
    "/data_adapters/",
    "/data_adapter.py",
    "/utils/data_utils.py",
    "/python/ops/script_ops.py",
)


def switch_off_trackers(folder: Path) -> None:
    os.environ.update(
        WANDB_MODE="disabled",
        MLFLOW_TRACKING_URI=(folder / "mlflow").as_uri(),
        MLFLOW_ALLOW_FILE_STORE="true",
        COMET_START_ONLINE="0",
        NEPTUNE_MODE="debug",
        CLEARML_OFFLINE_MODE="1",
    )


class NetworkGuard(Hooks):
    """After `start`, stops code that connects, sends or starts a program, except to read data."""

    def __init__(self, stop: Stop, applies: Callable[[], bool] = lambda: True) -> None:
        super().__init__()
        self.data_uses_it = False  # the data was seen to come from a connection or a program
        self._stop = stop
        self._applies = applies
        self._process = os.getpid()
        # This byte is shared with the processes that the code forks before the start.
        self._is_started = mmap.mmap(-1, 1)
        self._is_sealed = False
        self.listen(
            {
                "socket.getaddrinfo": lambda host, *_: self._attempt(f"connect to {host}"),
                "socket.connect": lambda _, peer: self._attempt(f"connect to {_name(peer)}"),
                "socket.sendto": lambda _, peer: self._attempt(f"send to {_name(peer)}"),
                "socket.sendmsg": self._sending,
            }
        )
        for name in ("send", "sendall", "sendfile"):
            self.before(socket.socket, name, self._sending)
        for name in ("send", "write"):
            self.before(ssl.SSLSocket, name, self._sending)
        before_programs(self, lambda words: self._attempt(f"run `{' '.join(words)}`"))

    def start(self) -> None:
        self._is_started[0] = 1

    def seal(self) -> None:
        """Cut off native code too, such as a database's driver, and programs that run already.

        It cannot be undone.
        """
        if self._is_sealed or self.data_uses_it:
            return
        self._is_sealed = True
        this = psutil.Process()
        for child in this.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.cmdline() != this.cmdline() and not is_of_a_pool(child.cmdline()):
                    child.kill()
        for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
            with contextlib.suppress(OSError):  # it was closed meanwhile, or was not connected
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    _shut_down(descriptor)
        try:
            linux.refuse_connections()
        except OSError as error:
            _logger.warning("Only Python's connections are stopped, since %s.", error.strerror)

    def _sending(self, connection: socket.socket, *_: Any, **__: Any) -> None:
        if self._is_started[0] and not _is_internal(connection):
            self._attempt("send over a connection that it had opened")

    def _attempt(self, action: str) -> None:
        if not (self._is_started[0] and self._applies()):
            return
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]  # noqa: SLF001
        if not self._is_sealed and any(reader in file for file in files for reader in _READERS):
            self.data_uses_it = True
        elif os.getpid() == self._process:
            self._stop(action)
        else:
            raise PermissionError(f"After a shortened training, the code may not {action}.")


def _name(address: Any) -> str:
    return f"{address[0]}:{address[1]}" if isinstance(address, tuple) else os.fsdecode(address)


def _is_internal(connection: socket.socket) -> bool:
    """Tell whether it only links this program's threads or processes, or the GPU's driver."""
    with contextlib.suppress(OSError):
        if connection.family == socket.AF_UNIX:
            peer = os.fsdecode(connection.getpeername())
            return not peer or "nvidia" in peer or "/pymp-" in peer
    return False


def _shut_down(descriptor: int) -> None:
    with socket.socket(fileno=os.dup(descriptor)) as connection:
        families = {socket.AF_INET, socket.AF_INET6, socket.AF_UNIX}
        if connection.family in families and not _is_internal(connection):
            connection.getpeername()  # a server that listens sends nothing by itself
            connection.shutdown(socket.SHUT_RDWR)
