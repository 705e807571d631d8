"""The last check, on patches that are wrong in each way that it is to notice.

No knob's proof stands before it.
"""

import click
import keras
import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner

import workbench as wb
from tests import helpers, short_bursts
from workbench.cli import applying, main
from workbench.protocol.patch import Change, Patch
from workbench.questions.code.last_check import LastCheck

SCRIPT = """
class Counting(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        pass
def noisy(a, b):
    return a + tf.random.normal([4], stddev=0.01), b
train = rows.map(noisy).shuffle(256).batch(32)
model = small(optimizer=keras.optimizers.SGD(0.1), metrics=["accuracy"])
history = model.fit(train, epochs=1000, validation_data=(x, y), callbacks=[Counting()], verbose=0)
assert len(history.history["val_loss"]) == 1000
model.predict(x, steps=3, batch_size=8, verbose=0)
"""
LEAK = (
    "callbacks=[Counting(), keras.callbacks.LambdaCallback(on_epoch_end=lambda *_, k=[]:"
    " k.append(np.ones(10**7)))]"
)
FAULTS = {
    "syntax": (
        "model.predict",
        " model.predict",
        "it does not compile (train.py:25: unexpected indent)",
    ),
    "error": (
        "model.predict",
        "model.history.nothing",
        "it failed at train.py:25 with AttributeError",
    ),
    "updates": ("batch(32)", "batch(32).take(7)", "an epoch makes 7 updates instead of 8"),
    "examples": ("rows.map", "rows.skip(1).map", "an epoch has 255 examples instead of 256"),
    "validation": ("=(x, y)", "=(x[1:], y[1:])", "the validation has 255 examples instead of 256"),
    "frozen": ("map(noisy)", "map(noisy).cache()", "the data is the same in every epoch"),
    "hooks": (
        "metrics=",
        "steps_per_execution=4, metrics=",
        "your `Counting.on_train_batch_end` gets",
    ),
    "memory": ("callbacks=[Counting()]", LEAK, "its memory grows by 8"),
    "rows": ("steps=3", "steps=4", "`predict` gives 32 rows instead of 24"),
    "labels": (
        "stddev=0.01), b",
        "stddev=0.01), tf.cast(a[1] > 0, tf.float32)",
        "while the original gives",
    ),
}


class Checker:
    def __init__(self, folder, body):
        self.path = helpers.script(folder, body)
        self.bench, self.known = wb.Workbench.from_script(self.path), []

    def __call__(self, old, new, **knobs):
        text = self.path.read_text()
        assert old in text
        context = helpers.run_context(self.bench, **knobs or {"steps_per_execution": 4})
        with context.running():
            return LastCheck(context, self.known).of(
                Patch("", sources={str(self.path): text.replace(old, new)})
            )
        pytest.fail(context.failure.message + context.failure.details)


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    checker = Checker(tmp_path_factory.mktemp("checked"), SCRIPT)
    yield checker
    checker.bench.close()


@pytest.mark.parametrize("fault", helpers.long_except(FAULTS, 0, 1, 2, 5, 6, 9))
def test_a_wrong_patch_is_refused_with_what_differs(check, fault):
    old, new, said = FAULTS[fault]
    outcome = check(old, new)
    assert (outcome.passed, said in outcome.text) == (False, True), outcome.text


def test_another_order_is_within_what_the_original_varies_by(check):
    outcome = check("shuffle(256)", "shuffle(256, seed=5)")
    assert outcome[:2] == (
        True,
        (
            "Checked in short runs: both versions run to their end, and agree in updates, examples,"
            " variation of the data, calls of your hooks, logged values, outputs and growth of"
            " memory."
        ),
    )


def test_a_patch_that_changes_learning_must_only_get_as_far(check):
    assert check("batch(32)", "batch(64)", batch_size=64).passed
    assert (
        "it failed at train.py:25"
        in check("model.predict", "1 / 0; model.predict", batch_size=64).text
    )


def test_a_model_that_logs_the_same_but_answers_otherwise_is_refused(check):
    """As when it was trained on trimmed rows, and the user calls it on padded ones."""
    flipped = "model.layers[0].kernel.assign(-model.layers[0].kernel)\nx = -x\n"
    flipped += "history = model.fit(train.map(lambda a, b: (-a, b))"
    said = check("history = model.fit(train", flipped).text
    assert "the trained model's outputs on your inputs differ" in said


def test_a_script_that_fails_by_itself_must_be_matched_up_to_that_line(tmp_path):
    check = Checker(
        tmp_path,
        "model = small()\nmodel.fit(x, y, verbose=0)\nprint(model)\nraise KeyError('late')",
    )
    assert (
        "get to where it failed at train.py:18 with KeyError"
        in check("model.fit", "pass\nmodel.fit").text
    )
    assert not check("print(model)", "raise KeyError('early')").passed


def test_long_epochs_are_cut_alike_in_both_runs(tmp_path):
    script = """
        sys.modules["workbench.dry_run.recorder"]._EXAMINED_SECONDS = 0.1
        small().fit(rows.repeat().batch(4), steps_per_epoch=10**7, epochs=50, verbose=0)
    """
    outcome = Checker(tmp_path, script)("small()", "small(steps_per_execution=4)")
    assert "run to their end, and agree in updates, logged" in outcome.text


@pytest.mark.long
def test_long_loops_are_cut_alike_in_both_runs(tmp_path):
    loop = """
        model, optimizer = small(), keras.optimizers.SGD(0.1)
        for epoch in range(10**6):
            for a, b in rows.repeat(10**5).batch(16):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((model(a)[:, 0] - b) ** 2)
                weights = model.trainable_weights
                optimizer.apply(tape.gradient(loss, weights), weights)
    """
    check = Checker(tmp_path, loop)
    assert "run to their end, and agree in updates, logged values and weights" in check.bench.code(
        wb.Config(eager=False)
    )
    assert "while the original gives" in check("- b)", "- b + 1)", eager=False).text


def test_a_patch_of_a_helper_module_is_the_one_that_runs(tmp_path):
    (tmp_path / "data.py").write_text("def batches(rows):\n    return rows.batch(32)\n")
    check = Checker(tmp_path, "import data\nsmall().fit(data.batches(rows), verbose=0)")
    context = helpers.run_context(check.bench, prefetch=2)
    patch = Patch(
        "", sources={str(tmp_path / "data.py"): "def batches(rows):\n    return rows.batch(16)\n"}
    )
    with context.running():
        outcome = LastCheck(context, []).of(patch)
    assert outcome[:2] == (False, "an epoch makes 16 updates instead of 8")


def test_a_script_that_cannot_run_twice_in_one_folder_starts_from_scratch(take, tmp_path):
    code = take(f"os.mkdir('{tmp_path}/run')\nsmall().fit(x, y, verbose=0)").code(
        wb.Config(steps_per_execution=4)
    )
    assert code.startswith("# Checked in short runs: both versions run to their end")


def test_live_objects_are_compared_on_the_snapshot():
    space = {}
    exec(helpers.PRELUDE, space)
    seen = []
    noting = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(1))
    model, x, y = space["small"](), space["x"], space["y"]
    with wb.Workbench(model, x, y, epochs=4, validation_split=0.25, callbacks=[noting]) as bench:
        checked = bench.code(wb.Config(steps_per_execution=4)).splitlines()[0]
    assert checked.startswith(
        "# Checked on the snapshot, since live objects have no text to run again"
    )
    assert "calls of your hooks, logged values, outputs and growth of memory" in checked
    assert (seen, int(model.optimizer.iterations)) == ([], 0)


def test_a_live_step_is_compared_on_the_snapshot():
    weight = tf.Variable(np.ones(4, "float32"))

    def step(a):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((a * weight) ** 2)
        weight.assign_sub(0.1 * tape.gradient(loss, weight))
        return loss

    with wb.Workbench.from_step(
        step, tf.data.Dataset.from_tensor_slices(np.ones((64, 4), "float32")).batch(8), 3
    ) as bench:
        checked = bench.code(wb.Config(eager=False, steps_per_execution=4)).splitlines()[0]
    assert "agree in examples, variation of the data, logged values, weights" in checked


# What follows the training depends on the pipeline's stages, which no proof of a knob can know.
NEEDS_ITS_CACHE_OFF = """
def load(a, b):
    waited = tf.numpy_function(lambda a: time.sleep(0.004) or a, [a], tf.float32)
    return tf.ensure_shape(waited, [4]), b
train = rows.map(load).batch(8)
small().fit(train, epochs=50, verbose=0)
assert "Cache" not in str([train, train._input_dataset])
"""


def test_tune_drops_the_knob_to_blame_and_offers_the_best_that_passes(take, monkeypatch):
    short_bursts.shorten(monkeypatch.setattr)
    tuning = take(NEEDS_ITS_CACHE_OFF).tune(100, knobs={"cache": [True], "parallel_map": [16]})
    assert (tuning.status, tuning.best.config, tuning.is_confirmed) == (
        "ok",
        wb.Config(parallel_map=16),
        True,
    ), tuning
    assert (
        "The last check dropped cache: with it, it failed at train.py:21 with AssertionError."
        in tuning.notes
    )
    assert {trial.status for trial in tuning.trials if trial.config.cache} == {"failed"}
    assert tuning.code.startswith("# Checked in short runs: both versions run to their end")


def test_a_patch_that_fails_is_withheld(tmp_path):
    script = helpers.script(
        tmp_path, "model = small()\nmodel.fit(x, y)\nassert model.optimizer.iterations == 8"
    )
    result = CliRunner().invoke(main, ["code", str(script), "--try", "batch_size=64"])
    assert (result.exit_code, "+++" in result.output) == (2, False)
    assert (
        "The patch was run and is withheld, since it failed at train.py:17 with AssertionError"
        in result.output
    )


@pytest.mark.quick
def test_apply_writes_no_winner_that_was_not_measured_afresh(tmp_path):
    (script := tmp_path / "train.py").write_text("old")
    patch = Patch("diff", changes={str(script): Change(b"old", b"new")})
    patch.sources = {str(script): "new"}
    common = {
        "config": wb.Config(),
        "snapshot": helpers.SNAPSHOT,
        "machine": helpers.MACHINE,
        "started": "",
        "seconds": 1,
    }
    with pytest.raises(click.ClickException, match="not measured afresh"):
        applying.apply(wb.Tuning(**common, budget=1, code=patch))
    assert script.read_text() == "old"
    applying.apply(wb.Tuning(**common, budget=1, code=patch, is_confirmed=True))
    assert script.read_text() == "new"
