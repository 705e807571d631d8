"""Under each rewrite, the patched script and `fit` learn what the original script does."""

import contextlib
from pathlib import Path

import numpy as np
import psutil
import pytest

import workbench as wb
from tests import helpers
from tests.questions.code.plain_python import in_new_process, patched, run_whole
from tests.worker.rewrites.models import FROZEN, PADDED, PYTHON
from tests.worker.safety import trying

FIT = "history = model.fit({}, epochs=2, verbose=0)\n"
BRANCHES = """
inputs = keras.Input((4,))
left = layers.Dense(4, "tanh", trainable=False)(inputs)
right = layers.Dense(4)(layers.Dense(4, trainable=False)(left))
joined = layers.Add()([layers.BatchNormalization()(right), left])
base = keras.Model(inputs, joined, name="base")
outer = keras.Input((4,))
model = keras.Model(outer, layers.Dense(1, "sigmoid")(base(outer * 2 - 1, training=False)))
model.compile("adam", "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
"""
TAGGER = """
given = {"ids": keras.Input((30,), dtype="int32"), "known": keras.Input((30,), dtype="bool")}
hidden = layers.GRU(4, return_sequences=True)(words()(given["ids"]), mask=given["known"])
model = keras.Model(given, layers.Dense(3, "softmax")(hidden))
# No mask reaches the loss.
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(ignore_class=-1))
inputs, tags = {"ids": ids, "known": ids > 0}, np.where(ids > 0, ids % 3, -1)
sample = {name: part[:3] for name, part in inputs.items()}
"""
DATASET = """
class Rows(keras.utils.PyDataset):
    def __len__(self):
        return 16
    def __getitem__(self, at):
        return x[16 * at : 16 * at + 16], y[16 * at : 16 * at + 16]
model = small()
"""
CHECKPOINT = "callbacks=[keras.callbacks.ModelCheckpoint('kept.keras')]"
JOBS = {
    "frozen pipeline": (
        {"precompute": True, "steps_per_execution": 2},
        FROZEN + "head = 'mine'\nmodel = on(frozen(layers.Dense(8, 'relu'),"
        " layers.BatchNormalization()))\n"
        + FIT.format(f"train, validation_data=val, {CHECKPOINT}")
        + "assert head == 'mine' and keras.models.load_model('kept.keras').input_shape =="
        " (None, 4)",
    ),
    "frozen in part": (
        {"precompute": True},
        FROZEN + BRANCHES + FIT.format("train, validation_data=(x[:40], y[:40])"),
    ),
    "frozen arrays": (
        {"precompute": True, "batch_size": 32},
        FROZEN
        + "model = small(layers.Dense(8, trainable=False))\n"
        + FIT.format("x, y, 32, shuffle=False, validation_split=0.25, sample_weight=1 + y"),
    ),
    "frozen repeated": (
        {"precompute": True},
        FROZEN
        + "model = on(frozen(layers.Dense(8)))\n"
        + FIT.format("rows.repeat().batch(16), steps_per_epoch=16"),
    ),
    "padded arrays": (
        {"trim_padding": True, "validation_batch_size": 24},
        PADDED
        + "model = small(keras.Input((30,)), words(), layers.GlobalAveragePooling1D())\n"
        + FIT.format("front, labels, 16, shuffle=False, validation_split=0.25"),
    ),
    "padded in front of an LSTM": (
        {"trim_padding": True},
        PADDED
        + "model = small(keras.Input((30,)), words(), layers.LSTM(4))\n"
        + FIT.format("front, labels, 16, shuffle=False"),
    ),
    "padded labels": (
        {"trim_padding": True},
        PADDED
        + TAGGER
        + FIT.format("batches(inputs, tags, 1.0 + ids % 2), validation_data=(inputs, tags)"),
    ),
    "validation's own line": (
        {"validation_batch_size": 128, "eager": False},
        PYTHON
        + "model = small(run_eagerly=True)\nval = rows.batch(2).prefetch(1)\n"
        + FIT.format("rows.batch(64), validation_data=val"),
    ),
    "a shared line": (
        {"validation_batch_size": 64, "vectorize": True, "parallel_map": 2},
        PYTHON + "def ready(data):\n    data = data.map(lambda a, b: (tf.tanh(a), b))\n    data ="
        " data.batch(8)\n    return data\nmodel = small()\n"
        + FIT.format("ready(rows), validation_data=ready(rows), validation_steps=16"),
    ),
    "python on batches": (
        {"processes": 2},
        PYTHON
        + "def work(a):\n    return np.sort(a)\nmodel = small()\n"
        + FIT.format("rows.map(through).batch(16)"),
    ),
    "python among operations": (
        {"processes": 2},
        PYTHON
        + "def work(a):\n    return np.sort(a)\ndef both(a, b):\n    a, b = through(a + 1, b)\n"
        "    if b > 0:\n        a = a * 2\n    return a, b\nmodel = small()\n"
        + FIT.format("rows.map(both).batch(16)"),
    ),
    "dataset": ({"processes": 2}, PYTHON + DATASET + FIT.format("Rows(), shuffle=False")),
    "eager everywhere": (
        {"eager": False},
        PYTHON
        + "tf.config.run_functions_eagerly(True)\nmodel = small()\n"
        + FIT.format("rows.batch(64)"),
    ),
}


@pytest.mark.parametrize(
    "name", helpers.long_except(list(JOBS), "frozen in part", "padded arrays", "python on batches")
)
def test_the_history_and_the_predictions_stay(take, tmp_path, name):
    knobs, body = JOBS[name]
    with contextlib.chdir(tmp_path):
        bench, config = take(body), wb.Config(**knobs)
        trial = helpers.good_burst(bench, **knobs)
        assert (trial.ignored, knobs.items() <= trial.effective.to_dict().items()) == ({}, True)
        original, pasted = (in_new_process(run_whole, script) for script in patched(bench, trial))
        fitted = bench.fit(config).history
    for history in (pasted["history"], fitted):
        assert history.keys() == original["history"].keys()
        for key, values in original["history"].items():
            np.testing.assert_allclose(history[key], values, rtol=2e-3, err_msg=key)
    np.testing.assert_allclose(pasted["reloaded"], original["reloaded"], atol=1e-4)


@pytest.mark.parametrize(
    ("draw", "mapped"),
    helpers.long_except(
        [("rng.random(4)", "through"), ("np.random.rand(4)", "lambda a, b: through(a + 1, b)")], 0
    ),
)
def test_each_example_gets_draws_of_its_own_in_processes(take, tmp_path, draw, mapped):
    body = f"rng = np.random.default_rng(0)\ndef work(a):\n    return {draw}.astype('float32')\n"
    body += f"train = rows.map({mapped}).batch(16)\nmodel = small()\nhistory = model.fit(train)\n"
    body += (
        "assert len({tuple(row) for _ in range(2) for a, _ in train for row in a.numpy()}) == 512\n"
    )
    bench = take(PYTHON + body)
    script = trying.patched(tmp_path / "train.py", processes=2)
    assert in_new_process(run_whole, script)["history"]["loss"]
    assert "loky.ProcessPoolExecutor(2)" in script.read_text()
    assert "fresh seed" in helpers.good_burst(bench, processes=2).notes[0]
    assert helpers.eventually(lambda: not left_by_workers())


def left_by_workers():
    files = Path("/dev/shm").glob("sem.loky-*")
    return [file for file in files if not psutil.pid_exists(int(file.name.split("-")[1]))]


@pytest.mark.long
def test_the_processes_of_a_dataset_draw_apart(take, tmp_path):
    body = DATASET.replace(
        "return x[", "open('draws', 'a').write(f'{np.random.rand()}\\n')\n        return x["
    )
    with contextlib.chdir(tmp_path):
        _, script = patched(take(PYTHON + body + FIT.format("Rows()")), wb.Config(processes=2))
        in_new_process(run_whole, script)
        draws = Path("draws").read_text().split()
    assert len(set(draws)) == len(draws) >= 32


@pytest.mark.long
def test_a_random_map_that_draws_for_each_example_is_vectorized(take):
    bench = take("""
        def shake(a, b):
            image = tf.reshape(a, tf.concat([tf.shape(a)[:-1], [2, 2, 1]], 0))
            image = tf.image.random_flip_left_right(image)
            return tf.reshape(image, tf.shape(a)) + keras.random.normal(tf.shape(a), seed=seeds), b
        def noise(a, b):
            return a + tf.random.uniform(tf.shape(a)), b
        seeds = keras.random.SeedGenerator(0)
        small().fit(rows.map(shake).map(noise).shuffle(9).batch(16))
    """)
    assert ".shuffle(9).batch(16)" in bench.code(config := wb.Config(vectorize=True))
    assert bench.code(config).endswith(".map(noise))\n")


@pytest.mark.long
def test_buckets_change_learning_and_keep_every_example(take, tmp_path):
    body = "model = small(words(), layers.GlobalAveragePooling1D())\n"
    body += FIT.format("batches(ids, labels)")
    body += "assert sum(len(b) for _, b in globals()['buckets']) == 96\n"
    with contextlib.chdir(tmp_path):
        bench = take(PADDED + body)
        assert in_new_process(
            run_whole, patched(bench, config := wb.Config(trim_padding="bucket"))[1]
        )["history"]
    assert helpers.good_burst(bench, trim_padding="bucket").effective.trim_padding == "bucket"
    assert bench.check(config, seeds=2, epochs=2).verdict in {"learns", "inconclusive"}


@pytest.mark.long
def test_check_trains_on_features_and_judges_the_whole_model(take):
    bench = take(FROZEN + "on(frozen(layers.Dense(8))).fit(train, validation_data=val)")
    check = bench.check(wb.Config(precompute=True), seeds=2, epochs=2)
    assert (check.status, check.verdict) == ("ok", "learns")
