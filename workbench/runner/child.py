"""A worker's side of the runner: set the process up, then call the entry point."""

import contextlib
import ctypes
import faulthandler
import importlib
import os
import pkgutil
import signal
import socket
import sys
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

MESSAGE, PAUSING = b"m", b"p"
_PR_SET_PDEATHSIG = 1


class Channel:
    """The connection to the kernel. It is not stdout, so that prints cannot corrupt a result."""

    def __init__(self, connection: Connection, folder: Path) -> None:
        self._connection = connection
        self.folder = folder  # for this worker's files; removed when it ends

    def send(self, message: bytes) -> None:
        self._connection.send_bytes(MESSAGE + message)

    def pause(self, message: bytes) -> bytes:
        """Send a message, then freeze with all threads and child processes.

        Returns the kernel's reply.
        """
        self._connection.send_bytes(PAUSING + message)
        os.killpg(0, signal.SIGSTOP)
        # The signal can reach another thread first, so wait for the kernel's message too.
        return self._connection.recv_bytes()


def run(channel_descriptor: int, log_descriptor: int) -> NoReturn:
    status = 1
    try:
        _detach(log_descriptor)
        os.set_inheritable(channel_descriptor, False)
        connection = Connection(channel_descriptor)
        entry, folder, payload = connection.recv()
        pkgutil.resolve_name(entry)(Channel(connection, Path(folder)), payload)
        status = 0
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
    except BaseException:  # noqa: BLE001 - a forked child must never return into the server's loop
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _detach(log_descriptor: int) -> None:
    # A stopped process group that loses its parent gets SIGHUP, on macOS too.
    os.setpgid(0, 0)
    os.dup2(log_descriptor, 1)
    os.dup2(log_descriptor, 2)
    os.close(log_descriptor)
    faulthandler.enable(all_threads=False)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):
            # If memory runs out, kill this worker first.
            Path("/proc/self/oom_score_adj").write_text("1000")


def _wait_as_spare(server: socket.socket, modules: Sequence[str]) -> None:
    for module in modules:
        importlib.import_module(module)
    _, descriptors, _, _ = socket.recv_fds(server, 1, 2)
    with server, contextlib.suppress(OSError):
        server.send(b"a")  # the server may now close its copies
    if descriptors:
        run(*descriptors)


if __name__ == "__main__":
    _wait_as_spare(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
