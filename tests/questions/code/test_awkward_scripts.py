"""Scripts with awkward but ordinary layout: each is patched, and then run in plain Python."""

import nbformat
import pytest

import workbench as wb
from tests import helpers
from tests.questions.code.plain_python import (
    in_new_process,
    patched,
    printed_by,
    printed_by_cells,
    with_snippets,
)
from tests.questions.code.writing import applied, assert_is_complete, written
from tests.worker.editing.layouts import laid_out
from tests.worker.editing.texts import block

IMPORTS = "import keras\nimport numpy as np\nimport tensorflow as tf\n"
DATA = """
keras.utils.set_random_seed(0)
x = np.random.normal(size=(64, 4)).astype("float32")
y = x.sum(1, keepdims=True)
"""
MODEL = (
    'model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "relu"),'
    " keras.layers.Dense(1)])\n"
)
COMPILE = 'model.compile("sgd", "mse")\n'
START = IMPORTS + DATA + MODEL
WEIGHTS = 'print("RESULT", round(float(sum(np.abs(w).sum() for w in model.get_weights())), 3))\n'
UPDATES = 'print("RESULT", int(model.optimizer.iterations))\n'
LOOP = """
train = tf.data.Dataset.from_tensor_slices((x, y)).batch(8)
optimizer = keras.optimizers.SGD()
metric = keras.metrics.MeanAbsoluteError()
for epoch in range(2):
    for xb, yb in train:
        with tf.GradientTape() as tape:
            out = model(xb, training=True)
            loss = keras.ops.mean((out - yb) ** 2)
        grads = tape.gradient(loss, model.trainable_weights)
        optimizer.apply_gradients(zip(grads, model.trainable_weights))
        metric.update_state(yb, out)
print("RESULT", round(float(metric.result()), 3))
"""


def in_main(text):
    return "def main():\n" + "".join(f"    {line}\n" for line in text.splitlines()) + "main()\n"


FROZEN = START.replace('"relu"', '"relu", trainable=False') + COMPILE
# Each has its knobs, and code that the patched script must have.
SAME_OUTPUT = {
    "comment_in_step": (
        START + LOOP.replace("        grads =", "#         print(loss)\n        grads =") + WEIGHTS,
        {"eager": False},
        "@tf.function\ndef train_step(",
    ),
    "loop_local_import": (in_main(START + LOOP + WEIGHTS), {"eager": False}, "@tf.function"),
    "one_line_if": (
        FROZEN
        + "TRAIN = True\nif TRAIN: model.fit(x, y, epochs=2, shuffle=False, verbose=0)\n"
        + WEIGHTS,
        {"precompute": True},
        "\n    head.fit(",
    ),
    "string_in_scope": (
        START
        + 'NOTE = """first\nsecond"""\n'
        + COMPILE
        + 'model.fit(x, y, verbose=0)\nprint("RESULT", repr(NOTE))\n',
        {"strategy": "mirrored"},
        ".scope():",
    ),
    "an optimizer above the model": (
        IMPORTS
        + DATA
        + "optimizer, metrics = keras.optimizers.Adam(), [keras.metrics.MeanAbsoluteError()]\n"
        + MODEL
        + 'model.compile(optimizer, "mse", metrics=metrics); model.fit(x, y, verbose=0)\n'
        + 'print("RESULT", optimizer.iterations.numpy())\n',
        {"strategy": "mirrored"},
        ".scope():\n    optimizer, metrics =",
    ),
    "a step below the environment": (
        "import os\n" + in_main('os.environ["NOTE"] = "1"\n' + START + LOOP + WEIGHTS),
        {"eager": False},
        "\n    @tf.function",
    ),
    "a step after a semicolon": (
        START
        + LOOP.replace("        with tf", "        n = 1; xb = xb * 1.0\n        with tf").replace(
            "    ", "\t"
        )
        + WEIGHTS,
        {"eager": False, "xla": True},
        "@tf.function(jit_compile=True)",
    ),
    "data within stars": (
        FROZEN
        + "data, options = (x, y), dict(validation_data=(x, y), shuffle=False, verbose=0)\n"
        + "print('RESULT', round(model.fit(*data, epochs=2, **options).history['val_loss'][-1],"
        " 3))\n",
        {"precompute": True},
        "**dict(options, validation_data=",
    ),
}


def patched_script(folder, text, **knobs):
    (path := folder / "train.py").write_text(text, newline="")
    with wb.Workbench.from_script(path) as bench:
        patch = written(bench, **knobs)
    assert_is_complete(patch)
    return path, applied(patch)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", helpers.long_except(list(SAME_OUTPUT), 0, 1, 2, 3))
def test_the_patched_script_prints_the_same(tmp_path, name):
    text, knobs, code = SAME_OUTPUT[name]
    old, new = patched_script(tmp_path, text, **knobs)
    assert code in new.read_text()
    assert in_new_process(printed_by, new) == in_new_process(printed_by, old) != []


def test_fit_options(tmp_path):
    text = (
        START
        + COMPILE
        + "options = dict(batch_size=8, epochs=2, verbose=0)\nmodel.fit(x, y, **options)\n"
        + UPDATES
    )
    (path := tmp_path / "train.py").write_text(text)
    with wb.Workbench.from_script(path) as bench:
        _, new = patched(bench, wb.Config(batch_size=16))
    assert new.read_text() == text.replace("batch_size=8", "batch_size=16")
    assert in_new_process(printed_by, new) == ["RESULT 8"]


def test_env_before_import(tmp_path):
    text = block("""
        import os
        import numpy as np
        os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
        print("RESULT", "tf" in globals())
        from tensorflow.keras import Input, Sequential, layers
        x = np.ones((64, 4), "float32")
        model = Sequential([Input((4,)), layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(x, x[:, :1], verbose=0)
        from tensorflow import config
        print("RESULT", config.threading.get_intra_op_parallelism_threads())
    """)
    _, new = patched_script(tmp_path, text, threads=1)
    assert in_new_process(printed_by, new) == ["RESULT False", "RESULT 1"]


def pasted_cells(folder, cells, **knobs):
    path = folder / "train.ipynb"
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), path
    )
    with wb.Workbench.from_script(path) as bench:
        code = written(bench, **knobs)
    assert not code.needs_a_hand, code
    return with_snippets(cells, code)


NOTEBOOK = [
    "import numpy as np\nx = np.random.rand(256, 4)",
    "from keras.models import Sequential\nfrom keras.layers import Dense",
    "net = Sequential([Dense(1)])",
    "net.compile('adam', 'mse')",
    "%time net.fit(x, x[:, 0], epochs=2, verbose=0)",
]


def test_threads_in_notebook(tmp_path):
    cells = pasted_cells(tmp_path, NOTEBOOK, threads=1)
    asking = (
        "import tensorflow\nprint('RESULT',"
        " tensorflow.config.threading.get_inter_op_parallelism_threads())"
    )
    assert in_new_process(printed_by_cells, [*cells, asking]) == ["RESULT 1"]


@helpers.LONG
def test_a_strategy_over_several_cells(tmp_path):
    cells = pasted_cells(tmp_path, NOTEBOOK, strategy="mirrored", batch_size=64)
    assert cells[-1] == "%time net.fit(x, x[:, 0], epochs=2, verbose=0, batch_size=64)"
    asking = (
        "print('RESULT', net.distribute_strategy.num_replicas_in_sync,"
        " net.optimizer.iterations.numpy())"
    )
    assert in_new_process(printed_by_cells, [*cells, asking]) == ["RESULT 2 8"]


@helpers.LONG
def test_a_shuffle_that_moves_out_of_a_branch_keeps_its_condition(tmp_path):
    text = block("""
        def make(training):
            rows = tf.data.Dataset.from_tensor_slices((x, y))
            if training:
                rows = rows.shuffle(64, seed=1)
            return rows.map(lambda a, b: (a * 2, b)).batch(8)
        model.compile(**{"optimizer": "sgd", "loss": "mse"})
        model.fit(make(True), verbose=0)
        labels = np.concatenate([b for _, b in make(False)])
        print("RESULT", np.array_equal(labels, y), model.optimizer.name)
    """)
    _, new = patched_script(tmp_path, START + text, cache=True, optimizer="adam")
    assert (
        ".cache().apply(lambda dataset: dataset.shuffle(64, seed=1) if training else dataset)"
        in new.read_text()
    )
    assert "if training:" not in new.read_text()
    assert in_new_process(printed_by, new) == ["RESULT True adam"]


@helpers.LONG
def test_a_rate_that_the_script_sets_later_does_not_undo_the_patch(tmp_path):
    text = block("""
        model.compile(keras.optimizers.SGD(0.5), "mse")
        model.optimizer.learning_rate.assign(0.25)
        model.fit(x, y, verbose=0)
        print("RESULT", float(model.optimizer.learning_rate))
    """)
    _, new = patched_script(tmp_path, START + text, learning_rate=0.125)
    assert in_new_process(printed_by, new) == ["RESULT 0.125"]


@helpers.LONG
def test_live_objects_get_their_values_in_the_cells_that_define_them(tmp_path, start_kernel):
    (tmp_path / "settings.py").write_text("RATE = 0.01\n")
    cells = [
        "!true\nBATCH = 8",
        f"import settings, workbench as wb\n{IMPORTS}",
        DATA + MODEL + "%time model.compile(keras.optimizers.SGD(settings.RATE), 'mse')",
        "bench = wb.Workbench(model, x, y, batch_size=BATCH)",
    ]
    with start_kernel(tmp_path) as kernel:
        for cell in cells:
            kernel.run(cell)
        code = kernel.run(
            "print(bench.code(wb.Config(batch_size=16, learning_rate=0.5, xla=True, threads=1)))"
        )
    assert "# In the place of line 1 of settings.py:\nRATE = 0.5\n" in code
    assert "# In the place of line 2 of cell 1:\nBATCH = 16\n" in code
    assert "# After line 4 of cell 2:\ntf.config.threading" in code
    assert (
        "line 6 of cell 3:\n%time model.compile(keras.optimizers.SGD(settings.RATE), 'mse',"
        " jit_compile=True)" in code
    )


CONFIGURED = (
    "import argparse\nimport settings\n"
    + START
    + block("""
        parser = argparse.ArgumentParser()
        parser.add_argument("--batch", type=int, default=8)
        args, _ = parser.parse_known_args()
        rows = tf.data.Dataset.from_tensor_slices((x, y))
        train = rows.shuffle(settings.BUFFER).map(lambda a, b: (a * 2, b))
        optimizer = keras.optimizers.SGD(settings.RATE, momentum=0.5)
        model.compile(optimizer, "mse")
        model.fit(train.batch(args.batch).repeat(), steps_per_epoch=len(x) // args.batch, verbose=0)
    """)
)


def test_values_change_where_the_script_defines_them(tmp_path):
    (tmp_path / "settings.py").write_text("RATE = 0.01\nBUFFER = 64\n")
    (path := tmp_path / "train.py").write_text(CONFIGURED)
    with wb.Workbench.from_script(path) as bench:
        code = written(bench, batch_size=16, learning_rate=0.05, cache=True)
    moved = ".map(lambda a, b: (a * 2, b)).cache().shuffle(settings.BUFFER)"
    script = CONFIGURED.replace("default=8", "default=16")
    assert code.sources == {
        str(tmp_path / "settings.py"): "RATE = 0.05\nBUFFER = 64\n",
        str(path): script.replace(".shuffle(settings.BUFFER).map(lambda a, b: (a * 2, b))", moved),
    }


@helpers.LONG
def test_a_value_from_the_command_line_is_left_to_the_user(tmp_path):
    (tmp_path / "settings.py").write_text("RATE = 0.01\nBUFFER = 64\n")
    (path := tmp_path / "train.py").write_text(CONFIGURED)
    with wb.Workbench.from_script(path, ["--batch", "8"]) as bench:
        code = bench.code(wb.Config(batch_size=16))
    assert (code.needs_a_hand, code.sources) == (True, {})
    assert "run the script with --batch=16" in code


@helpers.LONG
def test_a_py_dataset_gets_its_batch_size_where_it_is_made(tmp_path):
    text = block("""
        SIZE = 8
        class Rows(keras.utils.PyDataset):
            def __init__(self, batch_size):
                super().__init__()
                self.batch_size = batch_size
            def __len__(self):
                return len(x) // self.batch_size
            def __getitem__(self, i):
                return tuple(part[i * self.batch_size :][: self.batch_size] for part in (x, y))
        model.fit(Rows(SIZE), verbose=0)
    """)
    _, new = patched_script(tmp_path, START + COMPILE + text + UPDATES, batch_size=16)
    assert "SIZE = 16" in new.read_text()
    assert in_new_process(printed_by, new) == ["RESULT 4"]


@helpers.LONG
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "name", ["comment_in_step", "loop_local_import", "one_line_if", "string_in_scope"]
)
def test_in_any_layout_it_prints_the_same(tmp_path, name, seed):
    text, knobs, _ = SAME_OUTPUT[name]
    (path := tmp_path / "train.py").write_text(laid_out(text, f"{name} {seed}"), newline="")
    with wb.Workbench.from_script(path) as bench:
        code = bench.code(wb.Config(**knobs))
    (new := tmp_path / "patched.py").write_bytes(code.changes[str(path)].new)
    assert in_new_process(printed_by, new) == in_new_process(printed_by, path) != []
