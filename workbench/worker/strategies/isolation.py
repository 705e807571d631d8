"""A private network for a local cluster.

TensorFlow's server listens on every interface, and asks for no password.
"""

import ctypes
import fcntl
import signal
import socket
import struct
import sys

import psutil

from workbench.errors import WorkloadError
from workbench.sandbox import linux

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
_PR_SET_PDEATHSIG = 1


def enter_private_network() -> None:
    """Give this process and its later children a loopback of their own, and no other interface."""
    try:
        linux.unshare(linux.NEW_NETWORK)
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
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
    """Return the bytes that this network's loopback has carried, headers included."""
    return int(psutil.net_io_counters(pernic=True, nowrap=False)["lo"].bytes_recv)
