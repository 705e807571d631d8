"""The system calls of Linux that Python 3.11 lacks."""

import ctypes
import os
import platform
import struct
import sys
from pathlib import Path

# The flags of unshare.
NEW_MOUNTS = 0x20000
NEW_NETWORK = 0x40000000
_NEW_USER = 0x10000000
# The flags of mount.
_READ_ONLY = 0x1
_REMOUNT = 0x20
_BIND = 0x1000
_RECURSIVE = 0x4000
_SLAVE = 0x80000
_KEPT_FLAGS = 0x2 | 0x4 | 0x8  # nosuid, nodev and noexec, which only root may clear
_NO_NEW_PRIVILEGES = 38
# The numbers of seccomp, connect, sendto and sendmmsg.
_SYSTEM_CALLS = {"x86_64": (317, 42, 44, 307), "aarch64": (277, 203, 206, 269)}


def _call(name: str, *arguments: object) -> None:
    if sys.platform != "linux":
        raise OSError(0, "only Linux has namespaces")
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"the system refused {name}: {os.strerror(number)}")


def unshare(namespaces: int) -> None:
    """Give this process, and its later children, namespaces of their own."""
    user = os.geteuid()
    group = os.getegid()
    try:
        _call("unshare", namespaces)
    except PermissionError:  # for a user without privileges
        _call("unshare", namespaces | _NEW_USER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def mount(
    source: Path | str, target: Path, kind: str = "", flags: int = 0, options: str = ""
) -> None:
    _call(
        "mount",
        os.fsencode(source),
        bytes(target),
        kind.encode(),
        ctypes.c_ulong(flags),
        options.encode(),
    )


def stop_sharing_mounts() -> None:
    """Keep this namespace's mounts from reaching the system's, which still arrive here."""
    mount("", Path("/"), flags=_SLAVE | _RECURSIVE)


def bind(source: Path, target: Path, recursive: bool = True, read_only: bool = False) -> None:
    mount(source, target, flags=_BIND | (_RECURSIVE if recursive else 0))
    if read_only:
        kept = os.statvfs(source).f_flag & _KEPT_FLAGS
        mount("", target, flags=_BIND | _REMOUNT | _READ_ONLY | kept)


def refuse_connections() -> None:
    """Make connecting or sending to an address fail for good, in all threads and new children."""
    if platform.machine() not in _SYSTEM_CALLS:
        raise OSError(0, f"the system calls of {platform.machine()} are not known")
    seccomp, connect, sendto, sendmmsg = _SYSTEM_CALLS[platform.machine()]
    load = 0x20
    jump_if_equal = 0x15
    give = 0x06
    allow = 0x7FFF0000
    refuse = 0x00050001  # with EPERM
    program = [  # each is an operation, the steps to skip if equal and if not, and a value
        (load, 0, 0, 0),  # the number of the call
        (jump_if_equal, 5, 0, connect),
        (jump_if_equal, 4, 0, sendmmsg),
        (jump_if_equal, 0, 2, sendto),
        (load, 0, 0, 56),  # the length of its address
        (jump_if_equal, 0, 1, 0),
        (give, 0, 0, allow),
        (give, 0, 0, refuse),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    set_filter = in_all_threads = ctypes.c_ulong(1)
    _call("prctl", _NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _call("syscall", ctypes.c_long(seccomp), set_filter, in_all_threads, header)
