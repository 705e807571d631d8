"""What matters on a GPU, and can be seen without one."""

import shutil
import subprocess
import sys
import uuid

import keras
import pynvml
import pytest
import tensorflow as tf

import workbench as wb
from tests import helpers
from tests.gpu import stand_in
from workbench.capture.origins import Origins
from workbench.measure import cuda_order, gpus
from workbench.measure.client import loss_as_failure
from workbench.measure.crowding import IN_ALTERNATE_BURSTS
from workbench.questions.compress.worker import exporting
from workbench.questions.compress.worker.examples import Examples, read_pieces
from workbench.runner.process import Limits, WorkerLost
from workbench.worker import explain
from workbench.worker.devices import Devices

ERRORS = {
    "cudaSetDevice() on GPU:0 failed. Status: out of memory": "Out of memory",
    "Failed copying input tensor to /device:GPU:0: Dst tensor is not initialized.": "Out of",
    "Failed to initialize BLAS support": "Probably",
    "No algorithm worked!  Error messages:": "Probably",
    "Failed to load in-memory CUBIN: CUDA_ERROR_UNKNOWN": "Probably",
}


@pytest.mark.quick
@pytest.mark.parametrize("text", ERRORS)
def test_cudas_other_words_for_a_full_gpu(text):
    raised = explain.failure(tf.errors.InternalError(None, None, text), wb.Config(), Origins())
    aborted = loss_as_failure(
        WorkerLost("crashed", -6, f"F0000 00:00:1 gpu.cc:1] {text}\n"), Limits()
    )
    for failure in (raised, aborted):
        assert (failure.status, failure.on_gpu) == ("out_of_memory", True)
        assert failure.message.startswith(ERRORS[text])


@pytest.mark.quick
def test_the_peak_is_that_of_the_fullest_gpu(monkeypatch):
    devices = object.__new__(Devices)
    devices._gpus = ["GPU:0", "GPU:1"]
    monkeypatch.setattr(
        tf.config.experimental, "get_memory_info", {"GPU:0": {"peak": 5}, "GPU:1": {"peak": 7}}.get
    )
    assert devices.peak_device_memory() == 7


@pytest.mark.quick
@pytest.mark.parametrize(
    ("visible", "uuid"), [(None, "GPU-aa"), ("1,0", "GPU-bb"), ("GPU-b", "GPU-bb"), ("-1", None)]
)
def test_cuda_visible_devices_chooses_the_card(visible, uuid, monkeypatch):
    monkeypatch.setattr(
        gpus,
        "read_cards",
        lambda: [gpus.Card("T4", each, 9, 0, {}) for each in ("GPU-aa", "GPU-bb")],
    )
    assert getattr(gpus.GpuChoice(visible).read(), "uuid", None) == uuid


# A stand-in for CUDA's driver, whose first device is NVML's second unless it is asked for the order
# of the bus.
LIBCUDA = """
#include <stdlib.h>
#include <string.h>
int cuInit(int flags) { return getenv("CUDA_VISIBLE_DEVICES") ? 100 : 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int number) {
    *device = getenv("CUDA_DEVICE_ORDER") ? number : 1 - number;
    return 0;
}
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, device ? 0xbb : 0xaa, 16); return 0; }
"""


@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="It compiles a library for Linux."
)
def test_cards_are_numbered_as_cuda_numbers_them(monkeypatch, tmp_path):
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"],
        input=LIBCUDA,
        text=True,
        check=True,
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setattr(cuda_order, "uuids", cuda_order.uuids.__wrapped__)
    cards = [
        gpus.Card(name, f"GPU-{uuid.UUID(digit * 32)}", 9, 0, {})
        for name, digit in (("slow", "a"), ("fast", "b"))
    ]
    monkeypatch.setattr(gpus, "read_cards", lambda: cards)
    choices = [gpus.GpuChoice(), gpus.GpuChoice("1"), gpus.GpuChoice(order="PCI_BUS_ID")]
    assert [choice.read().name for choice in choices] == ["fast", "slow", "slow"]


@pytest.mark.quick
@pytest.mark.parametrize("is_divided", [False, True])
def test_a_card_that_does_not_tell_its_memory_is_healthy(monkeypatch, caplog, is_divided):
    def refuse(_handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)

    stand_in.patch_nvml(monkeypatch.setattr)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 1)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigMode", lambda _: (int(is_divided), 0))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", refuse)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", refuse)
    choice = gpus.GpuChoice("MIG-1234" if is_divided else None)
    assert (choice.read().name, choice.read().is_full, choice.holder()) == (
        stand_in.NAME,
        False,
        "",
    )
    assert caplog.text == ""


@pytest.mark.quick
def test_a_broken_driver_reaches_the_log(monkeypatch, caplog):
    def mismatch():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(pynvml, "nvmlInit", mismatch)
    assert gpus.cards() == []
    assert "version mismatch" in caplog.text


@pytest.mark.parametrize("layer", helpers.long_except([keras.layers.LSTM, keras.layers.GRU], 0))
def test_recurrent_layers_are_exported_without_cudnn(layer, monkeypatch, tmp_path):
    model = keras.Sequential([keras.Input((3, 2)), keras.layers.Bidirectional(layer(2))])
    structure, pieces = read_pieces(
        tf.data.Dataset.from_tensors((tf.ones((2, 3, 2)), tf.ones((2, 4)))), 2
    )
    examples = Examples(structure, pieces, pieces, False, [], [])
    monkeypatch.setattr(
        sys.modules["keras.src.backend.tensorflow.rnn"], "_is_gpu_available", lambda: True
    )
    traced = tf.function(model, autograph=False).get_concrete_function(tf.TensorSpec((1, 3, 2)))
    assert b"CudnnRNNV3" in traced.graph.as_graph_def().SerializeToString()
    saved = exporting.write_saved_model(model, examples, tmp_path, batch=1)
    assert b"CudnnRNN" not in (saved / "saved_model.pb").read_bytes()


def test_the_kernel_never_starts_tensorflows_runtime_for_a_script(tmp_path):
    program = f"""
import workbench as wb
from workbench.measure import workers
workers.launcher.warm()  # it imports TensorFlow while this process does
import keras, pickle
from tensorflow.python.eager import context
bench = wb.Workbench.from_script({str(helpers.script(tmp_path, "small().fit(x, y)"))!r})
first = bench.fit(epochs=2, callbacks=[keras.callbacks.TerminateOnNaN()])
second = bench.fit(epochs=1)
assert second.history["loss"][0] < first.history["loss"][-1]
assert pickle.loads(pickle.dumps(second)).history == second.history
print(context.context()._initialized)
assert second.model is bench.model and bench.model.history is second
print(int(bench.model.optimizer.iterations.numpy()), context.context()._initialized)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.splitlines()[-2:] == ["False", "24 True"], done.stderr[-3000:]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_memory_that_no_driver_tells_of_is_shared_the_same_way(real_files, take, tmp_path):
    bench = take(f"""
        import fcntl
        held = []
        class Exclusive(layers.Identity):
            def call(self, inputs):
                held[:] = held or [open({str(tmp_path / "lock")!r}, "w")]
                try:
                    fcntl.flock(held[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise tf.errors.ResourceExhaustedError(None, None, "OOM") from None
                return inputs
        small(keras.Input((4,)), Exclusive()).fit(x, y)
    """)
    bench.compare(effort=helpers.QUICK)
    assert helpers.live_workers()
    assert bench.profile(logdir=tmp_path).status == "ok"  # though the warm worker held the lock
    comparison = bench.compare(wb.Config(batch_size=64), effort=helpers.QUICK)
    assert (helpers.problems([comparison]), IN_ALTERNATE_BURSTS in comparison.warnings) == (
        [],
        True,
    )
    assert helpers.live_workers() == []
