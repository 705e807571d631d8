"""The GPUs as CUDA numbers them.

A process of its own asks, since CUDA reads its variables once in each.
"""

import ctypes
import functools
import logging
import os
import subprocess
import sys
import uuid

_logger = logging.getLogger(__name__)
_SECONDS = 60


@functools.cache
def uuids(order: str | None) -> list[str]:
    """Return the UUID of every GPU, as NVML spells it, under this CUDA_DEVICE_ORDER.

    The list is empty if CUDA does not work.
    """
    ignored = {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"}
    variables = {name: value for name, value in os.environ.items() if name not in ignored}
    if order:
        variables["CUDA_DEVICE_ORDER"] = order
    command = [sys.executable, "-I", __file__]
    try:
        asked = subprocess.run(
            command, env=variables, capture_output=True, text=True, timeout=_SECONDS, check=True
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        _logger.warning(
            "CUDA cannot be asked for the order of the GPUs, so NVML's is used: %s",
            error.stderr or error,
        )
        return []
    return asked.stdout.split()


def _print_uuids() -> None:
    """Print the UUIDs, by calls that make no context and so take no memory of a GPU."""
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(driver, name)(*arguments):
            sys.exit(f"{name} failed with CUDA's error {code}.")

    count = ctypes.c_int()
    device = ctypes.c_int()
    raw = ctypes.create_string_buffer(16)
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    for number in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), number)
        call("cuDeviceGetUuid", raw, device)
        sys.stdout.write(f"GPU-{uuid.UUID(bytes=raw.raw)}\n")


if __name__ == "__main__":
    _print_uuids()
