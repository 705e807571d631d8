"""The code is run, and the settings that it then has are read back."""

import functools
import re

import keras
import nbformat
import numpy as np
import pytest
import tensorflow as tf

import workbench as wb
from tests import helpers
from tests.questions.code.plain_python import in_new_process, settings_of, with_snippets
from tests.questions.code.writing import applied, written

PIPELINE = """
def double(a, b):
    return a * 2, b
def noise(a, b):
    return a + tf.random.normal([4]), b
train = rows.shuffle(256).map(double).map(noise).batch(16)
model = keras.Sequential([keras.Input((4,)), layers.Dense(8), layers.Dense(1, "sigmoid")])
model.compile("adam", "binary_crossentropy")
model.fit(train)
"""
IN_FUNCTIONS = """
SIZE = 16
def load(training):
    data = (
        rows.map(lambda a, b: (a * 2, b), num_parallel_calls=2)  # größer
        .cache()
        .batch(SIZE)
        .prefetch(1)
    )
    return data.repeat() if training else data
def build():
    inputs = keras.Input((4,))
    return keras.Model(inputs, layers.Dense(1)(layers.Dense(8)(inputs)))
def main():
    model = build()
    model.compile(
        optimizer=keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 100), 0.9),
        loss="mse",
    )
    model.fit(load(True), steps_per_epoch=256 // SIZE, validation_data=load(False))
if __name__ == "__main__":
    main()
"""
LOADER = """
class Loader(keras.utils.PyDataset):
    batch_size = 8
    def __len__(self):
        return 256 // self.batch_size
    def __getitem__(self, i):
        return tuple(part[i * self.batch_size :][: self.batch_size] for part in (x, y))
small().fit(Loader())
"""
HELPER = (
    "small(keras.Input((2, 4)),"
    " layers.GlobalMaxPool1D()).fit(keras.utils.timeseries_dataset_from_array(x, y, 2))"
)
DEEP = """
stack = [layers.Conv2D(16, 1, activation="relu") for _ in range(16)]
images = np.ones((32, 64, 64, 1))
small(keras.Input((64, 64, 1)), *stack, layers.GlobalAveragePooling2D()).fit(images, y[:32])
"""
DECAY = {
    "class_name": "ExponentialDecay",
    "config": {"initial_learning_rate": 0.1, "decay_steps": 9, "decay_rate": 0.5},
}


@pytest.fixture(scope="module")
def patch_of(tmp_path_factory):
    """Gives the patch for a script's body and some knobs. Each body gets only one snapshot."""

    @functools.cache
    def script(body):
        return helpers.script(tmp_path_factory.mktemp("code"), body)

    def patch(body, **knobs):
        with helpers.from_shared_snapshot(script(body)) as bench:
            return written(bench, **knobs)

    return patch


def assert_is_short_and_plain(diff, changed_lines):
    assert len(re.findall(r"^\+(?!\+)", diff, re.MULTILINE)) <= changed_lines, diff
    assert "workbench" not in diff


def settings_after(diff):
    return in_new_process(settings_of, applied(diff))


@pytest.mark.parametrize(
    ("body", "knobs", "changed_lines"),
    [
        (
            PIPELINE,
            {"cache": True, "parallel_map": "auto", "prefetch": "auto", "batch_size": 64},
            1,
        ),
        (
            PIPELINE,
            {"xla": True, "steps_per_execution": 8, "optimizer": "lamb", "accumulate": 2},
            1,
        ),
        (PIPELINE, {"precision": "mixed_float16", "learning_rate": 0.05}, 3),
        (PIPELINE, {"threads": 1, "allocator": "pooled"}, 3),
        (PIPELINE, {"strategy": "mirrored", "replicas": 2}, 4),
        (IN_FUNCTIONS, {"precision": "mixed_bfloat16", "learning_rate": 0.5, "xla": True}, 4),
        (IN_FUNCTIONS, {"strategy": "mirrored"}, 7),
        (
            "small().fit(x, y)",
            {"batch_size": 64, "steps_per_execution": 2, "learning_rate": 0.5},
            4,
        ),
        (LOADER, {"batch_size": 32, "parallel_map": 2}, 4),
        (HELPER, {"batch_size": 16, "prefetch": 3}, 1),
        (DEEP.replace("64", "4"), {"precision": "mixed_bfloat16", "batch_size": 2}, 3),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_the_diff_applies_the_config(patch_of, body, knobs, changed_lines):
    diff = patch_of(body, **knobs)
    assert knobs.items() <= settings_after(diff).items(), diff
    assert_is_short_and_plain(diff, changed_lines)


def test_the_diff_turns_stages_off(patch_of):
    knobs = {"cache": False, "parallel_map": 1, "prefetch": 0, "batch_size": 32}
    diff = patch_of(IN_FUNCTIONS, **knobs)
    # Only a burst tells that tf.data does not add its own threads or prefetch.
    with wb.Workbench.from_script(applied(diff)) as bench:
        assert knobs.items() <= helpers.good_burst(bench).effective.to_dict().items(), diff
    assert_is_short_and_plain(diff, changed_lines=7)


@pytest.mark.quick
def test_a_cache_keeps_order_and_augmentation_free(patch_of):
    line = "+train = rows.map(double).cache().shuffle(256).map(noise).batch(16)"
    assert line in patch_of(PIPELINE, cache=True)


def test_schedule_initializer_and_windows_line_ends(tmp_path):
    path = helpers.script(
        tmp_path, PIPELINE.replace("model.fit(train)\n", "model.fit(train)  # no end")
    )
    path.write_text(path.read_text(), newline="\r\n")
    with wb.Workbench.from_script(path) as bench:
        new = applied(written(bench, learning_rate=DECAY, initializer="ones"))
    assert new.read_bytes().count(b"\n") == new.read_bytes().count(b"\r\n")
    check = "assert (model.layers[0].kernel.numpy() == 1).all()\nmodel.fit("
    new.write_text(new.read_text().replace("model.fit(", check))
    rate = in_new_process(settings_of, new)["learning_rate"]
    assert DECAY["config"].items() <= rate["config"].items()


def test_a_model_with_its_own_compile(tmp_path):
    (path := tmp_path / "duel.py").write_text((helpers.CASES / "two_optimizers.py").read_text())
    knobs = {"xla": True, "steps_per_execution": 4, "optimizer": "sgd", "learning_rate": 0.02}
    with wb.Workbench.from_script(path) as bench:
        assert knobs.items() <= settings_after(written(bench, **knobs)).items()


def test_recompute_is_written_out_and_runs(patch_of):
    diff = patch_of(DEEP, recompute=True)
    assert "tf.recompute_grad" in diff
    assert settings_after(diff)["batch_size"] == 32


@pytest.mark.quick
def test_what_changes_nothing_says_so(take):
    bench = take("small().fit(x, y, batch_size=16)")
    assert bench.code(wb.Config(batch_size=16, xla=False)) == "# Nothing to change.\n"
    assert (
        bench.code(wb.Config(cache=True)) == "# cache is left out: arrays are in memory already.\n"
    )
    with pytest.raises(TypeError, match="must be a Config"):
        bench.code({"xla": True})


def pasted(cells, code):
    """The cells as one script, after a user has followed the comments."""
    heading = "# In the place of your call of fit:\n"
    snippets, _, fit = code.partition(heading)
    return "\n".join(with_snippets(cells, snippets)) + "\n" + (fit or "model.fit(train)")


CELLS = [
    helpers.PRELUDE,
    "def double(a, b):\n    return a * 2, b\n"
    "def prepare(data):\n    return data.map(double).batch(16)",
    "validation = rows.batch(16)\ntrain = rows.shuffle(256)\ntrain = prepare(train)",
    'model = keras.Sequential([\n    layers.Dense(8, name="wide"),\n    layers.Dense(1),\n])\n'
    'model.compile("adam", "mse")',
]
TIMED_CELLS = [
    "%%time\n\ndef triple(a, b):\n    return a * 3, b\n"
    "data = rows.map(triple).batch(16)\nlen(data)",
    "%time net = small()",
    "%%time\ntimed = wb.Workbench(net, data, epochs=2)",
    "%%time\nclass Broken(layers.Layer):\n    def call(self, x):\n        return x.numpy()\n"
    "    def compute_output_shape(self, shape):\n        return shape",
    "print(1)\n%time wb.Workbench(small(keras.Input((4,)), Broken()), x, y)",
]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory, start_kernel):
    """It has run `CELLS` as cells 1 to 4, and `TIMED_CELLS` as cells 6 to 10."""
    with start_kernel(tmp_path_factory.mktemp("kernel")) as kernel:
        handing_over = (
            "import workbench as wb\nbench = wb.Workbench(model, train, validation_data=validation)"
        )
        for cell in [*CELLS, handing_over, *TIMED_CELLS, "broken = _"]:
            kernel.run(cell)
        yield kernel


def test_cells_are_named_and_their_code_runs(kernel, tmp_path):
    knobs = {
        "batch_size": 64,
        "parallel_map": 2,
        "cache": True,
        "xla": True,
        "precision": "mixed_bfloat16",
        "threads": 1,
    }
    path = tmp_path / "pasted.py"
    kernel.run(f"open({str(path)!r}, 'w').write(bench.code(wb.Config(**{knobs})))")
    code = path.read_text()
    assert "# In the place of line 4 of cell 2:" in code
    assert "validation =" not in code
    path.write_text(pasted(CELLS, code))
    assert knobs.items() <= in_new_process(settings_of, path).items(), code

    places = kernel.run(
        "p = bench.profile()\nprint([(x.name, x.file, x.line) for x in p.layers + p.stages])"
    )
    assert "('wide', 'cell 4', 2)" in places
    assert "('double', 'cell 2', 1)" in places


def test_cells_under_time_magics_have_their_source(kernel):
    code = kernel.run("print(timed.code(wb.Config(batch_size=64, xla=True)))")
    assert "# In the place of line 5 of cell 6:\ndata = rows.map(triple).batch(64)" in code
    plain = kernel.run(
        "%%time\nprint(wb.Workbench(net, x, y, epochs=2).code(wb.Config(batch_size=64)))"
    )
    assert "net.fit(x, y, epochs=2, batch_size=64)" in plain
    place = kernel.run("print(broken.debug().findings[0].place)")
    assert place == 'cell 9, line 4, "return x.numpy()"\n'


def make_both():
    train = tf.data.Dataset.from_tensor_slices((np.ones((64, 4)), np.ones(64))).batch(8)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model, train


@pytest.mark.quick
def test_lines_are_found_through_a_helper_and_in_functions():
    model, train = make_both()
    with wb.Workbench(model, train) as bench:
        assert "np.ones(64))).batch(32)" in written(bench, batch_size=32)
    with wb.Workbench.from_functions(lambda: make_both()[0], lambda: make_both()[1]) as bench:
        assert "np.ones(64))).batch(32)" in written(bench, batch_size=32)


def test_where_no_line_is_found_the_code_still_runs():
    with wb.Workbench(*make_both()) as bench:
        code = bench.code(wb.Config(batch_size=32, xla=True, prefetch=2))
    model, train = make_both()
    exec(code, {"model": model, "train": train})
    assert "Put your own names for `model` and `train`" in code
    assert (model.jit_compile, int(model.optimizer.iterations)) == (True, 2), code


@pytest.mark.long
def test_cells_are_found_when_a_helper_makes_the_workbench(tmp_path, start_kernel):
    cells = [
        helpers.PRELUDE + "import workbench as wb",
        "def bench_on(data):\n    return wb.Workbench(small(), data)",
        "other = rows.batch(4)\nbench = bench_on(data=rows.shuffle(9).batch(16))",
        "x[7, 2] = np.nan\nspoilt = wb.Workbench(small(), x, y)",
    ]
    with start_kernel(tmp_path) as kernel:
        for cell in cells:
            kernel.run(cell)
        code = kernel.run("print(bench.code(wb.Config(batch_size=64)))")
        place = kernel.run("print(spoilt.debug().findings[0].place)")
    assert (
        "# In the place of line 2 of cell 3:\nbench = bench_on(data=rows.shuffle(9).batch(64))"
        in code
    )
    # A cell that defines no function; and no progress bar stays behind.
    assert re.fullmatch(r'cell 4, line 2, ".+"\n', place)


def test_no_code_for_a_setting_that_does_not_train():
    with helpers.case("float32_constant") as bench:
        with pytest.raises(wb.WorkloadError, match=r"No code is written.*`offset`"):
            bench.code(wb.Config(precision="bf16"))
        failed = helpers.made_up_trial(
            knobs={"xla": True}, status="failed", message="At step 900 it broke."
        )
        with pytest.raises(wb.WorkloadError, match=r"Its trial failed\. At step 900"):
            bench.code(failed)


@pytest.mark.quick
def test_a_trial_or_a_tuning_stands_for_its_config(plain):
    best = helpers.made_up_trial(2.0, "faster", {"batch_size": 64})
    when = {
        "snapshot": helpers.SNAPSHOT,
        "machine": helpers.MACHINE,
        "started": "",
        "seconds": 1.0,
        "budget": 1.0,
    }
    tuning = wb.Tuning(config=wb.Config(), best=best, **when)
    code = plain.code(tuning)
    assert plain.code(best) == code
    assert ".batch(64)" in code
    assert plain.compare(tuning, effort=helpers.QUICK).trials[0].config == best.config
    with pytest.raises(ValueError, match="has no best setting"):
        plain.check(wb.Tuning(config=wb.Config(), **when))
    with pytest.raises(TypeError, match=r"a Trial or a Tuning, but got a Comparison\.$"):
        plain.code(helpers.made_up_comparison(best))


def test_a_notebook_with_timed_cells(tmp_path):
    cells = [
        helpers.PRELUDE,
        "%%time\ndata = rows.batch(16)",
        "%%time\nnet = small()\nnet.fit(data, epochs=2)",
    ]
    path = tmp_path / "train.ipynb"
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), path
    )
    with wb.Workbench.from_script(path) as bench:
        checked, _, lines = bench.code(wb.Config(batch_size=64)).partition("\n")
        assert checked.startswith("# Checked in a short run: the patched script runs to its end.")
        assert lines == "# In the place of line 2 of cell 2:\ndata = rows.batch(64)\n"
    cells[1] += "\n1 / 0"
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), path
    )
    with pytest.raises(wb.WorkloadError, match='At cell 2, line 3, "1 / 0": ZeroDivisionError'):
        wb.Workbench.from_script(path)
