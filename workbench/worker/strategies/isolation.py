"""A private network for a local cluster.

TensorFlow's server listens on every interface, and asks for no password.
"""

import ctypes
import fcntl
import signal
import socket
import struct
import sys
from pathlib import Path

from workbench.errors import WorkloadError
from workbench.sandbox import linux

_SET_FLAGS, _UP = 0x8914, 0x1
_PR_SET_PDEATHSIG = 1


def enter_private_network() -> None:
    """Leave this process and its later children with a loopback of their own, and no other interface."""
    try:
        linux.unshare(linux.NEW_NETWORK)
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    except OSError as error:
        raise WorkloadError(
            "A local cluster runs in a private network, and none can be made here"
            f" ({error.strerror}). Without one, anyone who can reach this machine can run code on"
            " it through TensorFlow's server. On a network that you trust, call"
            " bench.allow_open_cluster() or pass --allow-open-cluster."
        ) from None
    end_with_parent()


def end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def loopback_bytes() -> int:
    """All that this network's loopback has carried, headers included."""
    lines = (line.split(":") for line in Path("/proc/self/net/dev").read_text().splitlines())
    return next(int(parts[1].split()[0]) for parts in lines if parts[0].strip() == "lo")
