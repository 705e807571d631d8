"""Before TensorFlow starts, every task opens a lasting connection to the chief's port.

Left alone, TensorFlow waits for ever on a task that never came or has gone. Here such a task is
named in bounded time.
"""

import contextlib
import os
import select
import socket
import threading
import time
from collections.abc import Callable

from workbench.capture.workload import short_digest
from workbench.errors import WorkloadError
from workbench.protocol.hosts import Hosts

_GO = b"go\n"
_DONE = b"done\n"
_REFUSED = b"refused "
_OTHER_CLUSTER = "The chief has another cluster or setting. Give every task the same command."
_GREETING_SECONDS = 2.0
# The system probes a silent host, so a paused process still answers, and a host that vanished is
# missed in 30 s.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


class Rendezvous:
    """The chief's connection to each task, or one task's connection to the chief."""

    def __init__(self, hosts: Hosts, purpose: str) -> None:
        """Tasks belong together if they agree on the addresses and on `purpose`."""
        self._hosts = hosts
        self._dismissed = False
        self._token = short_digest((hosts.addresses, purpose))
        self._deadline = time.monotonic() + hosts.join_seconds
        self._connections: dict[int, socket.socket] = {}  # by the rank at the other end
        # Tasks other than the chief listen only to check that their port is free.
        with _listener(hosts.addresses[hosts.rank]) as listener:
            if hosts.rank:
                self._connections[0] = self._connect_to_chief()
            else:
                self._accept_tasks(listener)
        for connection in self._connections.values():
            connection.settimeout(None)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in _KEEP_ALIVE.keys() & vars(socket).keys():
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEP_ALIVE[name])
            if not hosts.rank:
                connection.sendall(_GO)

    def watch(self, on_end: Callable[[int | None], None]) -> None:
        """From a thread, call `on_end` with the first lost task's rank, or None on a dismissal."""
        ranks = {connection: rank for rank, connection in self._connections.items()}

        def wait() -> None:
            first = select.select(ranks, [], [])[0][0]
            if not self._dismissed:
                on_end(None if _read(first) == _DONE else ranks[first])

        if ranks:
            threading.Thread(target=wait, daemon=True).start()

    def dismiss(self) -> None:
        """Tell the tasks that the work ended well."""
        self._dismissed = True
        for connection in self._connections.values():
            with contextlib.suppress(OSError):
                connection.sendall(_DONE)

    def _greeting(self, rank: int) -> bytes:
        return f"{self._token} {rank}\n".encode()

    def _accept_tasks(self, listener: socket.socket) -> None:
        expected = {self._greeting(rank): rank for rank in range(1, len(self._hosts.addresses))}
        while missing := [rank for rank in expected.values() if rank not in self._connections]:
            left = self._deadline - time.monotonic()
            if left <= 0:
                problem = self._timeout_message(missing)
                for connection in self._connections.values():
                    _refuse(connection, problem)
                raise WorkloadError(problem)
            if select.select([listener], [], [], left)[0]:
                connection, _ = listener.accept()
                connection.settimeout(_GREETING_SECONDS)
                if rank := expected.get(_read(connection)):
                    self._connections[rank] = connection
                else:
                    _refuse(connection, _OTHER_CLUSTER)

    def _connect_to_chief(self) -> socket.socket:
        chief = self._hosts.addresses[0]
        while (left := self._deadline - time.monotonic()) > 0:
            with contextlib.suppress(OSError):
                connection = socket.create_connection(_split(chief), min(left, 5))
                connection.sendall(self._greeting(self._hosts.rank))
                # The chief's own wait ends within this time.
                connection.settimeout(self._hosts.join_seconds + _GREETING_SECONDS)
                answer = _read(connection)
                if answer == _GO:
                    return connection
                connection.close()
                if answer.startswith(_REFUSED):
                    reason = answer.removeprefix(_REFUSED).decode(errors="replace")
                    raise WorkloadError(reason.strip())
            time.sleep(0.02 if chief.startswith("127.") else 0.25)
        raise WorkloadError(self._timeout_message([0]))

    def _timeout_message(self, ranks: list[int]) -> str:
        names = ", ".join(map(self._hosts.name, ranks[:5]))
        if len(ranks) > 5:
            names += f" and {len(ranks) - 5} more"
        return (
            f"There was no word from {names} within {self._hosts.join_seconds:g} s. Start the same"
            " command for every task, check the addresses and the firewall, or raise"
            " --join-timeout."
        )


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _listener(address: str) -> socket.socket:
    host, port = _split(address)
    # A name can resolve to loopback on its own host, so then it listens where TensorFlow's server
    # is about to.
    literal = ":" in host or host.replace(".", "").isdigit() or host == "localhost"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host if literal else "", port), family=family)
    except OSError as error:
        raise WorkloadError(
            f"This task cannot listen at {address} ({os.strerror(error.errno or 0)}). "
            "Check that the address is this host's, and that the port is free."
        ) from None


def _read(connection: socket.socket) -> bytes:
    """Read one short line, and no byte beyond it."""
    line = b""
    with contextlib.suppress(OSError):
        while not line.endswith(b"\n") and len(line) < 2000 and (byte := connection.recv(1)):
            line += byte
    return line


def _refuse(connection: socket.socket, reason: str) -> None:
    with contextlib.suppress(OSError), connection:
        connection.sendall(_REFUSED + reason.encode() + b"\n")
