"""Functions, scripts and notebooks, and what is refused."""

import os
import sqlite3
import subprocess
import sys

import IPython
import keras
import nbformat
import numpy as np
import pytest
import tensorflow as tf

import workbench as wb
from tests import helpers

X = np.ones((32, 4), "float32")


def compiled():
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(4), keras.layers.Dense(4)], name="net"
    )
    model.compile("sgd", "mse")
    return model


def from_a_database():
    db = sqlite3.connect(":memory:", check_same_thread=False)

    def rows():
        for (value,) in db.execute("select 1 union select 2").fetchall() * 8:
            yield X[0] * value, X[0]

    return tf.data.Dataset.from_generator(rows, output_signature=(tf.TensorSpec([4]),) * 2).batch(4)


@pytest.mark.parametrize(
    "build_data", [from_a_database, lambda: {"x": X, "y": X, "batch_size": 4, "epochs": 9}]
)
def test_functions_run_in_the_worker(build_data):
    with wb.Workbench.from_functions(compiled, build_data) as bench:
        assert helpers.good_burst(bench).effective.batch_size == 4
        trial = helpers.good_burst(bench, batch_size=8, strategy="mirrored", precision="bf16")
        assert (trial.effective.batch_size, trial.effective.replicas, trial.ignored) == (8, 2, {})


def test_functions_see_the_kernels_policy():
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        bench = wb.Workbench.from_functions(compiled, lambda: (X, X))
    finally:
        keras.config.set_dtype_policy("float32")
    with bench:
        assert helpers.good_burst(bench).effective.precision == "mixed_bfloat16"


@pytest.mark.quick
def test_a_script_runs_once_with_its_arguments_up_to_the_chosen_fit(real_files, tmp_path):
    folder = tmp_path / "my scripts"
    folder.mkdir()
    code = helpers.PRELUDE + (
        "if __name__ == '__main__':\n"
        "    open(sys.argv[1], 'a').write('ran ')\n"
        "    model = small()\n"
        "    model.fit(x, y, batch_size=128)\n"
        "    try:\n"
        "        model.fit(x, y, batch_size=64)\n"
        "    finally:\n"
        "        open(sys.argv[1], 'a').write('went on')\n"
    )
    path = folder / "train it.py"
    path.write_bytes(b"\xef\xbb\xbf" + code.replace("\n", "\r\n").encode())
    with wb.Workbench.from_script(path, args=[tmp_path / "log"], fit_index=np.int64(1)) as bench:
        assert helpers.good_burst(bench).effective.batch_size == 64
        assert int(bench.model.optimizer.iterations) == 2
    assert (tmp_path / "log").read_text() == "ran "


def test_a_notebook_with_magics(tmp_path):
    # IPython 7's extension imports imp.
    can_reload = sys.version_info < (3, 12) or IPython.version_info >= (8,)
    reloading = "%load_ext autoreload\n%autoreload 2\n" if can_reload else ""
    cells = [
        f"%matplotlib inline\n{reloading}!echo 8 > size.txt\n{helpers.PRELUDE}",
        "def flip(a, b):\n    if b > 0:\n        a = -a\n    return a, b\ndisplay(x)",
        "%%time\nsmall().fit(rows.map(flip).batch(int(open('size.txt').read())))",
    ]
    path = tmp_path / "train.ipynb"
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells]), path
    )
    with wb.Workbench.from_script(path) as bench:
        assert helpers.good_burst(bench).effective.batch_size == 8


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("small()", "without calling model.fit"),
        ("keras.Sequential([layers.Dense(1)]).fit(x, y)", "not compiled"),
        ("1 / 0", r"train.py:15: ZeroDivisionError"),
        ("def broken(:", "SyntaxError"),
        (
            (
                "import argparse; p = argparse.ArgumentParser(); p.add_argument('data');"
                " p.parse_args()"
            ),
            "required: data",
        ),
        ("os.environ['KERAS_BACKEND'] = 'jax'; small().fit(x, y)", "jax backend"),
    ],
)
@pytest.mark.quick
def test_a_script_that_cannot_be_taken(take, body, words):
    with pytest.raises(wb.WorkloadError, match=words) as caught:
        take(body)
    assert len(str(caught.value)) < 350


def test_a_fit_index_beyond_the_script(take):
    with pytest.raises(wb.WorkloadError, match="below 1"):
        take("small().fit(x, y)", fit_index=1)


class PrivateModel:
    __module__ = "tensorflow.python.keras.engine.training"


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda: wb.Workbench(keras.Sequential([], name="raw"), X, X),
            wb.WorkloadError,
            "`raw` is not compiled",
        ),
        (lambda: wb.Workbench(compiled(), X[:0], X[:0]), wb.WorkloadError, "empty"),
        (
            lambda: wb.Workbench(compiled(), tf.data.Dataset.range(3).batch(4, True)),
            wb.WorkloadError,
            "empty",
        ),
        (lambda: wb.Workbench(compiled(), X, X[:5]), wb.WorkloadError, "differ in length"),
        (lambda: wb.Workbench(compiled(), "data.csv"), wb.WorkloadError, "holds a str"),
        (lambda: wb.Workbench(compiled(), X, X, batch_size=0), ValueError, "batch_size must be"),
        (lambda: wb.Workbench(compiled(), X, X, epoch=1), TypeError, "Did you mean 'epochs'"),
        (lambda: wb.Workbench(compiled()), TypeError, "data is missing"),
        (lambda: wb.Workbench(compiled, X, X), TypeError, "from_functions"),
        (lambda: wb.Workbench(PrivateModel(), X, X), wb.WorkloadError, "is private"),
        (lambda: wb.Workbench.from_functions(compiled(), list), TypeError, "must be a function"),
        (
            lambda: wb.Workbench.from_functions(compiled, lambda: 1 / 0),
            wb.WorkloadError,
            "build_data failed",
        ),
        (lambda: wb.Workbench.from_script("nowhere.py"), wb.WorkloadError, "no script"),
        (lambda: wb.example("image"), ValueError, "Did you mean 'images'"),
    ],
)
@pytest.mark.quick
def test_what_is_refused_at_once(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_data_that_turns_out_empty_is_a_row(take):
    trial = helpers.burst(take("small().fit(rows.filter(lambda a, b: b > 5).batch(8))"))
    assert (trial.status, trial.throughput) == ("failed", None)
    assert "yielded no batch" in trial.message


def test_a_generator_is_not_advanced_and_later_changes_miss_the_snapshot():
    data = X.copy()

    def batches():
        while True:
            yield data[:4], data[:4]

    generator, model = batches(), compiled()
    with wb.Workbench(model, generator) as bench:
        data = None
        model.compile("sgd", "mse", steps_per_execution=2)
        assert helpers.good_burst(bench).effective.steps_per_execution == 1
    assert generator.gi_frame.f_lasti <= 4


FLAGS_HELPER = """
from absl import flags
{}
DEPTH = flags.DEFINE_integer("depth", 1, "")
def check(a):
    assert (flags.FLAGS.depth, DEPTH.value, flags.FLAGS.gain) == (3, 3, 2.5)
    return a
"""
WITH_FLAGS = """
from absl import app, flags
import flag_helper
FLAGS = flags.FLAGS
flags.DEFINE_float("gain", 1.0, "")
def scale(a, b):
    assert FLAGS.gain == 2.5
    return flag_helper.check(a) * FLAGS.gain, b
app.run(lambda _: small().fit(rows.map(scale).batch(16)))
"""


@pytest.mark.parametrize("is_copied", [True, False])
def test_absl_flags_reach_a_map_and_a_helper_module(take, tmp_path, is_copied):
    connection = "" if is_copied else "import sqlite3; db = sqlite3.connect(':memory:')"
    (tmp_path / "flag_helper.py").write_text(FLAGS_HELPER.format(connection))
    trial = helpers.good_burst(take(WITH_FLAGS, args=["--gain=2.5", "--depth", "3"]))
    assert any("import your helper modules" in note for note in trial.notes) != is_copied


# It has no `if __name__ == "__main__"`.
PROGRAM = """
import sys, workbench as wb
print(sorted({"tensorflow", "keras", "pandas", "matplotlib", "scipy"} & sys.modules.keys()))
status = wb.Workbench.from_script(sys.argv[1]).compare(effort=0.1).baseline.status
print(status, "tensorflow" in sys.modules)

import keras, tensorflow as tf
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2048), keras.layers.Dense(1)])
model.compile("sgd", "mse")
rows = tf.data.Dataset.from_tensor_slices((tf.ones((64, 4)), tf.ones(64)))
with wb.Workbench(model, rows.map(lambda a, b: (a, b)).batch(64)) as bench:
    sizes = []
    for _ in range(2):
        bench.fit(epochs=1)
        bench.compress(variants=["tf_function"])
        sizes.append(sum(file.stat().st_size for file in bench._session.folder.rglob("*")))
print(sizes[1] - sizes[0])
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """The lines that PROGRAM printed in plain Python, and its temporary folder."""
    folder = tmp_path_factory.mktemp("program")
    temporary = tmp_path_factory.mktemp("temporary")
    (folder / "program.py").write_text(PROGRAM)
    done = subprocess.run(
        [sys.executable, folder / "program.py", helpers.script(folder, "small().fit(x, y)")],
        env=os.environ | {"TMPDIR": str(temporary), "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.splitlines(), temporary


def test_the_main_script_needs_no_guard_and_importing_is_light(program):
    printed, _ = program
    assert printed[:2] == ["[]", "ok False"]
    assert printed.count("[]") == 1


def test_the_snapshot_does_not_grow_and_no_file_stays_behind(program):
    printed, temporary = program
    assert abs(int(printed[-1])) < 1000
    assert helpers.eventually(lambda: not list(temporary.iterdir()), 10), list(temporary.iterdir())
