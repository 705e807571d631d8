"""`code` for the knobs on calls: the patch, what it prints, and the last check of wrong ones."""

import json

import pytest

import workbench as wb
from tests import helpers
from tests.questions.code.plain_python import in_new_process, printed_by
from tests.questions.code.writing import applied
from workbench.protocol.patch import Patch
from workbench.questions.code.last_check import LastCheck, Purpose
from workbench.questions.code.run import checked_remedy

DIRECT = wb.Config(direct_calls=True)
AGENT = """
keras.utils.set_random_seed(0)
model = small(optimizer=keras.optimizers.SGD(0.5))
total = 0
for i in range(10):
    guess = model.predict(x[[i]], verbose=0)
    model.fit(x[[i]], 1 - guess.round(), verbose=0)
    total += guess[0, 0]
print("RESULT", round(float(total), 4))
"""
SHAPES = """
import pandas as pd
keras.utils.set_random_seed(0)
model = small(metrics=["accuracy"])
table = pd.DataFrame(x)
seen = []
for i in range(12):
    chosen = list(range(28 + i // 2))
    model.fit(np.array([x[row] for row in chosen]), y[chosen], shuffle=False, verbose=0)
    history = model.fit(x[:4], y[:4], 8, class_weight={0: 1.0, 1: 2.0}, verbose=0)
    seen += history.history["loss"]
    seen += model.evaluate(table.iloc[[i]], pd.Series(y[[i]]), verbose=0)
    seen.append(model.predict(x[:40], verbose=0).mean())
print("RESULT", int(model.optimizer.iterations), round(float(sum(seen)), 3))
"""
ENDLESS = "for i in range(10**7):\n    model.predict(x[[i % 256]], verbose=0)\n"
FAULTS = {
    "prediction": ("predict(x[[i]], verbose=0)", "predict_on_batch(x[[i]] * 1.1)", "`predict`"),
    "no update": ("model.fit(", "i and model.fit(", "updates instead of"),
    "weights": ("1 - guess.round(), verbose=0", "1 - guess, verbose=0", "differ"),
}


def code_of(path, config=DIRECT):
    with wb.Workbench.from_script(path) as bench:
        return bench.code(config)


def assert_prints_the_same(path, patch):
    printed = in_new_process(printed_by, path)
    assert printed and in_new_process(printed_by, applied(patch)) == printed


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    path = helpers.script(tmp_path_factory.mktemp("agent"), AGENT)
    with wb.Workbench.from_script(path) as bench:
        yield path, bench, []


def test_the_snapshots_own_fit_is_replaced_and_the_script_prints_the_same(agent):
    path, bench, _ = agent
    patch = bench.code(DIRECT)
    assert "agree in updates, weights and what `predict` returns" in patch
    assert "+    guess = model.predict_on_batch(x[[i]])\n" in patch
    assert "+    model.train_on_batch(x[[i]], 1 - guess.round())\n" in patch
    assert_prints_the_same(path, patch)


@pytest.mark.parametrize("fault", helpers.long_except(FAULTS, 0))
def test_a_wrong_rewrite_is_refused(agent, fault):
    path, bench, known = agent
    old, new, said = FAULTS[fault]
    patch = Patch("", sources={str(path): path.read_text().replace(old, new)})
    context = helpers.run_context(bench, direct_calls=True)
    with context.running():
        outcome = LastCheck(context, known, Purpose.SAME_CALLS).of(patch)
    assert (outcome.passed, said in outcome.text) == (False, True), outcome.text


def test_a_burst_points_to_the_timeline(agent):
    _, bench, _ = agent
    assert "timeline(config=...)" in helpers.burst(bench, direct_calls=True).ignored["direct_calls"]


@pytest.mark.long
def test_a_patch_that_is_to_keep_the_results_is_compared(agent):
    path, bench, _ = agent
    options = helpers.run_context(bench).options

    def checked(old, new):
        patch = Patch("", sources={str(path): path.read_text().replace(old, new)})
        return checked_remedy(options, lambda _: None, patch, keeps_results=True)

    assert "what `predict` returns" in checked("total = 0", "total = 0.0").text
    assert "`predict`" in checked("predict(x[[i]]", "predict(x[[i, i]][:1] * np.nan").refusal


@pytest.mark.long
def test_step_knobs_are_written_beside_the_calls(tmp_path):
    body = f"model = small()\nmodel.fit(x, y, verbose=0)\n{ENDLESS}model.evaluate(x, y)\n"
    config = wb.Config(direct_calls=True, predict_batch_size=128, steps_per_execution=4)
    patch = code_of(helpers.script(tmp_path, body), config)
    assert "both versions run to their end" in patch
    for line in ("steps_per_execution=4", "predict_on_batch(", "evaluate(x, y, batch_size=128)"):
        assert line in patch


@pytest.mark.long
@pytest.mark.skipif(helpers.OLDER_KERAS, reason="Its methods for one batch log a running mean.")
def test_growing_batches_histories_and_tables_print_the_same(tmp_path):
    path = helpers.script(tmp_path, SHAPES)
    patch = code_of(path, wb.Config(direct_calls=True, predict_batch_size=64))
    assert "leaves" not in patch
    assert "if len(inputs := np.array([x[row] for row in chosen])) <= 32:" in patch
    assert_prints_the_same(path, patch)


@pytest.mark.long
def test_a_script_that_only_predicts_in_a_module_gets_a_patch(tmp_path):
    module = tmp_path / "scoring.py"
    module.write_text("def score(model, row):\n    return model.predict(row[None], verbose=0)\n")
    body = (
        "import importlib\nscore = importlib.import_module('scor' + 'ing').score\nmodel = small()\n"
    )
    patch = code_of(helpers.script(tmp_path, f"{body}while True:\n    score(model, x[0])\n"))
    assert "run to their end, and agree in what `predict` returns" in patch
    assert list(patch.changes) == [str(module)]


@pytest.mark.long
def test_a_call_that_also_serves_another_library_is_left(tmp_path):
    body = """
    class Mean:
        def predict(self, rows, verbose):
            return rows.mean(1)
    model = small()
    model.fit(x, y, verbose=0)
    for i in range(10):
        for each in (model, Mean()):
            each.predict(x[[i]], verbose=0)
    """
    patch = code_of(helpers.script(tmp_path, body))
    assert not patch.sources
    assert "no attribute 'predict_on_batch'" in patch


@pytest.mark.long
def test_a_notebooks_later_cell_is_edited_after_a_loop_of_ones_own(tmp_path):
    loop = """model = small()
for a, b in rows.batch(32):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(a)[:, 0] - b) ** 2)
    model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)
"""
    empty = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [empty | {"source": text} for text in (helpers.PRELUDE, loop, f"%pwd\n{ENDLESS}")]
    path = tmp_path / "train.ipynb"
    path.write_text(
        json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4})
    )
    patch = code_of(path)
    assert "of cell 3:\n    model.predict_on_batch(x[[i % 256]])" in patch


@pytest.mark.long
def test_keras_2_is_rewritten_too(tmp_path):
    body = f"import tf_keras as keras\nfrom tf_keras import layers\n{AGENT}"
    path = helpers.script(tmp_path, f"{body}model.evaluate(x, y)\n")
    patch = code_of(path, wb.Config(direct_calls=True, predict_batch_size=128))
    assert "train_on_batch" in patch and "evaluate(x, y, batch_size=128)" in patch
    assert_prints_the_same(path, patch)
