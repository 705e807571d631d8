"""A stand-in for a GPU, since the tests have none. Everything still computes on the CPU.

Its memory is a folder with a locked file for each process that holds some. As on a real GPU, a
process keeps what it took until it ends, paused or not. Each variable that is made beside it takes
its size, and the first also takes the setting `working`, which stands for the activations.
"""

import contextlib
import fcntl
import json
import os
import types
from pathlib import Path

TOTAL = 100_000_000
NAME = "Stand-in <T4>"
_open = []


def folder():
    return Path(os.environ["STAND_IN_GPU"])


def configure(**settings):
    (folder() / "settings").write_text(
        json.dumps({"gpus": 1, "found": True, "working": 1000} | settings)
    )


def setting(name):
    return json.loads((folder() / "settings").read_text())[name]


def holders():
    found = {}
    for path in folder().glob("held-*"):
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found[int(path.name.split("-")[1])] = int(file.read() or 0)
    return found


def take(size, pid=None):
    """Returns the locked file, or None if the memory is not free."""
    pid = pid or os.getpid()
    with (folder() / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        held = holders()
        if sum(held.values()) + size > TOTAL:
            return None
        (path := folder() / f"held-{pid}").write_text(str(held.get(pid, 0) + size))
        if pid not in held:
            _open.append(path.open())
            fcntl.flock(_open[-1], fcntl.LOCK_EX)
        return _open[-1]


@contextlib.contextmanager
def held_by(pid, share):
    with take(int(share * TOTAL), pid):
        yield


def patch_nvml(replace):
    import pynvml

    def processes(_):
        return [
            types.SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in holders().items()
        ]

    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: setting("gpus"),
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetMigMode": lambda _: (0, 0),
        "nvmlDeviceGetName": lambda _: NAME,
        "nvmlDeviceGetUUID": lambda index: f"GPU-{index}abc",
        "nvmlDeviceGetMemoryInfo": lambda _: types.SimpleNamespace(
            total=TOTAL, used=sum(holders().values())
        ),
        "nvmlDeviceGetComputeRunningProcesses": processes,
    }.items():
        replace(pynvml, name, function)


def patch_tensorflow():
    """For the server that starts workers."""
    import tensorflow as tf
    from tensorflow.python.eager import context
    from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, ResourceVariable

    state = types.SimpleNamespace(visible=None, held=0, autotuned=True)
    physical, init, device = (
        tf.config.list_physical_devices,
        ResourceVariable.__init__,
        BaseResourceVariable.device,
    )

    def gpus():
        count = (
            setting("gpus")
            if setting("found") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
            else 0
        )
        return [
            tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU")
            for index in range(count)
        ]

    def visible(_kind):
        return gpus() if state.visible is None else state.visible

    def set_visible(devices, _kind):
        state.visible = devices if isinstance(devices, list) else [devices]
        (folder() / "shown").write_text(" ".join(gpu.name for gpu in state.visible))

    def make_variable(variable, *args, **kwargs):
        init(variable, *args, **kwargs)
        if visible("GPU") and "CPU" not in context.context().device_name:
            variable.stand_in_device = "/job:localhost/replica:0/task:0/device:GPU:0"
            size = variable.shape.num_elements() * variable.dtype.size + (
                0 if state.held else setting("working")
            )
            if not take(size):
                raise tf.errors.ResourceExhaustedError(
                    None, None, "OOM when allocating tensor by allocator GPU_0_bfc"
                )
            state.held += size

    ResourceVariable.__init__ = make_variable
    BaseResourceVariable.device = property(
        lambda self: vars(self).get("stand_in_device") or device.fget(self)
    )
    tf.config.list_physical_devices = lambda kind=None: gpus() if kind == "GPU" else physical(kind)
    tf.config.get_visible_devices, tf.config.set_visible_devices = visible, set_visible
    tf.config.experimental.get_device_details = lambda _: {"device_name": NAME}
    # Until it is reset, the peak is that of cuDNN's autotuning, which takes all that it can get.
    real = tf.config.experimental.get_memory_info
    tf.config.experimental.get_memory_info = lambda name: (
        {"peak": TOTAL if state.autotuned else state.held} if "GPU" in name else real(name)
    )
    tf.config.experimental.reset_memory_stats = lambda _: setattr(state, "autotuned", False)
