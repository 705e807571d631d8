"""Whatever people bring, from a script and from a notebook's cell alike."""

import json
import textwrap

import pytest

import workbench as wb
from tests import helpers
from tests.capture.gallery import GALLERY, HELPER


@pytest.mark.parametrize("name", GALLERY)
def test_from_a_script(name, take, tmp_path, monkeypatch):
    code, knobs = GALLERY[name]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gallery_helper.py").write_text(HELPER)
    bench = take(code)
    monkeypatch.chdir("/")  # relative paths belong to the snapshot
    trial = helpers.good_burst(bench, batch_size=8, **knobs)
    assert (
        wb.Config(batch_size=8, **knobs).to_dict().items() <= trial.effective.to_dict().items()
    ), trial.ignored


@pytest.fixture(scope="module")
def kernel(start_kernel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cells")
    (folder / "gallery_helper.py").write_text(HELPER)
    with start_kernel(folder) as kernel:
        kernel.run(f"import sys; sys.path.append({str(helpers.ROOT)!r})")
        kernel.run("import json, workbench as wb\nfrom tests import helpers\n" + helpers.PRELUDE)
        yield kernel


@pytest.mark.parametrize(
    "name",
    helpers.long_except(
        GALLERY,
        "unbuilt subclass with custom parts and no get_config",
        "a generator object",
        "a PyDataset with a lock and several processes",
        "a tf.function and a tensor if",
        "a helper module, changed after its import",
    ),
)
def test_from_a_cell(name, kernel):
    code = textwrap.dedent(GALLERY[name][0])
    kernel.run(code.replace("model.fit(", "bench = wb.Workbench(model, "))
    kernel.run("trial = helpers.burst(bench); bench.close()")
    status, message, throughput = json.loads(
        kernel.run("print(json.dumps([trial.status, trial.message, trial.throughput]))")
    )
    assert status == "ok", message
    assert throughput > 0


OPEN_CONNECTION = """\
import sqlite3
db = sqlite3.connect(":memory:")
def load(row):
    return row * np.float32(db.execute("select 1").fetchone()[0])
loaded = rows.map(lambda a, b: (tf.numpy_function(load, [a], tf.float32), b))
try:
    wb.Workbench(small(), loaded.batch(8))
except wb.WorkloadError as error:
    print(error)
"""


def test_an_open_connection_is_named_with_its_cell(kernel):
    said = kernel.run(OPEN_CONNECTION)
    assert "`load` (cell " in said
    assert 'line 3, "def load(row):") uses `db`, a sqlite3.Connection' in said
    assert "from_functions" in said


def test_bucketing_says_why_the_batch_size_stays(take):
    bench = take("""
        tokens = keras.Input((None,), dtype="int32")
        model = small(tokens, layers.Embedding(9, 4), layers.GlobalAveragePooling1D())
        numbers = tf.data.Dataset.range(64, output_type=tf.int32)
        data = numbers.map(lambda i: (tf.range(1 + i % 8), 1.0))
        model.fit(data.bucket_by_sequence_length(lambda a, b: tf.shape(a)[0], [5], [4, 4]))
    """)
    trial = helpers.good_burst(bench, batch_size=16)
    assert trial.effective.batch_size == 4
    assert "differ in shape" in trial.ignored["batch_size"]


def test_a_model_under_the_users_own_strategy(tmp_path):
    path = tmp_path / "mirrored.py"
    path.write_text(
        textwrap.dedent("""
        import keras, numpy as np, tensorflow as tf
        cpu = tf.config.list_physical_devices("CPU")[0]
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
            model.compile("adam", "mse", metrics=["mae"])
        for _ in range(2):
            model.fit(np.ones((64, 4)), np.ones(64))
        """)
    )
    with wb.Workbench.from_script(path, fit_index=1) as bench:
        assert helpers.good_burst(bench).effective.replicas == 2
        assert helpers.good_burst(bench, strategy="single").effective.replicas == 1
