"""The server process: it imports once, starts workers, and clears up when the kernel dies.

A request is three descriptors: the worker's channel, its log, and a pipe on which the server
reports the worker's process id and, later, its exit status.
"""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from workbench.runner import child
from workbench.runner.scratch import remove_folder

NUMBER = struct.Struct("i")


class _Server:
    def __init__(self, control: socket.socket, kernel: int, modules: Sequence[str]) -> None:
        self.control, self.kernel, self.modules = control, kernel, modules
        self.reports: dict[int, int] = {}  # process id -> pipe
        self.wake, self.waker = socket.socketpair()
        # A spare's socket -> the descriptors sent over it. macOS can lose them if either is closed
        # before they arrive.
        self.unacknowledged: dict[socket.socket, list[int]] = {}

    def prepare(self) -> None:
        for module in self.modules:
            importlib.import_module(module)
        gc.freeze()  # else a worker's first collection copies every page of the imported modules

    def start_worker(self, channel: int, log: int, report: int) -> int:
        pid = os.fork()
        if pid == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (self.control, self.wake, self.waker):
                inherited.close()
            for pipe in (report, *self.reports.values()):
                os.close(pipe)
            child.run(channel, log)
        with contextlib.suppress(OSError):
            # On both sides, so that the group exists when the kernel gets the pid.
            os.setpgid(pid, pid)
        os.close(channel)
        os.close(log)
        return pid

    def serve(self) -> None:
        self.waker.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self.waker.fileno(), warn_on_full_buffer=False)
        # A fork of the kernel can hold the socket open, so the kernel can die without the socket
        # closing.
        while os.getppid() == self.kernel:
            ready, _, _ = select.select(
                [self.control, self.wake, *self.unacknowledged], [], [], 0.5
            )
            if self.wake in ready:
                self.wake.recv(4096)
            for spare in self.unacknowledged.keys() & ready:  # it has acknowledged, or died
                for descriptor in self.unacknowledged.pop(spare):
                    os.close(descriptor)
                spare.close()
            self.reap()
            if self.control in ready:
                _, descriptors, _, _ = socket.recv_fds(self.control, 1, 3)
                if not descriptors:
                    return
                channel, log, report = descriptors
                pid = self.start_worker(channel, log, report)
                self.reports[pid] = report
                _report(report, pid)

    def reap(self) -> None:
        for pid in list(self.reports):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                kill_group(pid)
                _report(self.reports[pid], os.waitstatus_to_exitcode(status))
                os.close(self.reports.pop(pid))

    def kill_workers(self) -> None:
        for pid in self.reports:
            kill_group(pid)


class _SpawningServer(_Server):
    """For macOS, where a fork after the imports is unsafe: a spare process does them early."""

    def prepare(self) -> None:
        self.spare_socket, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", child.__name__, str(theirs.fileno()), *self.modules]
        self.spare = subprocess.Popen(command, pass_fds=[theirs.fileno()], process_group=0)
        self.spare.returncode = 0  # `reap` waits for it; Popen must not
        theirs.close()

    def start_worker(self, channel: int, log: int, report: int) -> int:
        pid = self.spare.pid
        socket.send_fds(self.spare_socket, [b"w"], [channel, log])
        self.unacknowledged[self.spare_socket] = [channel, log]
        self.prepare()
        return pid

    def kill_workers(self) -> None:
        super().kill_workers()
        kill_group(self.spare.pid)


def kill_group(pid: int) -> None:
    semaphores = [file for file in Path("/dev/shm").glob("sem.loky-*") if _is_of_group(file, pid)]
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    for semaphore in semaphores:  # the process that would remove them has died too
        semaphore.unlink(missing_ok=True)


def _is_of_group(semaphore: Path, group: int) -> bool:
    """Look up the process in the semaphore's name. In a cluster it may not lead the group."""
    with contextlib.suppress(ProcessLookupError, ValueError):
        maker = int(semaphore.name.split("-")[1])
        return maker == group or os.getpgid(maker) == group
    return False


def _report(pipe: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe, NUMBER.pack(number))


def _main(control: str, kernel: str, scratch: str, method: str, *modules: str) -> None:
    server_class = _Server if method == "fork" else _SpawningServer
    server = server_class(socket.socket(fileno=int(control)), int(kernel), modules)
    server.prepare()
    try:
        server.serve()
    finally:
        server.kill_workers()
    time.sleep(0.1)  # a dying process closes its sockets before its children get a new parent
    if os.getppid() != int(kernel):
        remove_folder(Path(scratch))
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
