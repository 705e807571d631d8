"""Each remedy's text is applied as a user would, and the result runs without the workbench."""

import json
import subprocess

import nbformat
import pytest

import workbench as wb
from tests import helpers
from tests.capture import loops
from tests.questions.code.plain_python import (
    in_new_process,
    printed_by,
    printed_by_cells,
    with_snippets,
)
from tests.questions.debug.entry_points import UNHURRIED, with_remedy_tried
from tests.questions.debug.planted import PLANTED, changed

FAULTS = {f"{kind}: {name}": text for kind, each in PLANTED.items() for name, text in each.items()}
_SPARSE = '"sparse_categorical_crossentropy"'
SQUARES = changed("clusters", _SPARSE, '"mse"', '6, "softmax"', "6", "#data", "y = y[:, None]")
NAMED_LOSS = changed("clusters", '6, "softmax"', "6")
SEVERAL_LABELS = changed(
    "clusters",
    "#data",
    "y = (x[:, :6] > 0).astype('float32')",
    _SPARSE,
    '"categorical_crossentropy"',
)
TWO_OUTPUTS = changed(
    "clusters",
    "#model",
    "inputs = keras.Input((20,))\nshared = hidden[0](inputs)\nmodel = keras.Model(inputs,"
    ' [layers.Dense(6, name="kind")(shared), layers.Dense(1, name="size")(shared)])',
    *(_SPARSE, f'{{"size": "mse", "kind": {_SPARSE}}}', ', metrics=["accuracy"]', ""),
    *("fit(x, y,", 'fit(x, {"kind": y, "size": x[:, 0]},'),
)

# Each is true of the trained model only if the fault is gone.
CLASSES = "(model.predict(x, verbose=0).argmax(1) == y.ravel()).mean() > 0.9"
CLOTHES = "(model.predict(x, verbose=0).argmax(1) == y).mean() > 0.55"
INCOMES = "((model.predict(x, verbose=0)[:, 0] > 0.5) == y).mean() > 0.8"
PRICES = "np.abs(model.predict(x, verbose=0)[:, 0] - y).mean() < 0.5 * np.abs(y).mean()"
PROBABILITIES = f"{CLASSES} and np.allclose(model.predict(x, verbose=0).sum(1), 1, atol=1e-3)"
APART = (
    "not {a.numpy().tobytes() for a, _ in val.unbatch()} & {a.numpy().tobytes() for a, _ in"
    " train.unbatch()}"
)
SCRIPTS = {
    "mse on class numbers": (SQUARES, PROBABILITIES),
    "a loss by its name": (NAMED_LOSS, CLASSES),
    "a loss in a variable": (
        NAMED_LOSS.replace(_SPARSE, "LOSS").replace("#data", f"LOSS = {_SPARSE}"),
        CLASSES,
    ),
    "two edits": (SEVERAL_LABELS, "((model.predict(x, verbose=0) > 0.5) == y).mean() > 0.8"),
    "two outputs": (TWO_OUTPUTS, "(model.predict(x, verbose=0)[0].argmax(1) == y).mean() > 0.9"),
    "one unit": (FAULTS["output_mismatch: softmax over one unit, incomes"], INCOMES),
    "twice": (
        FAULTS["output_mismatch: softmax twice, clusters"],
        "model.predict(x, verbose=0).max() > 0.9",
    ),
    "out of reach": (FAULTS["output_mismatch: a sigmoid for quantities, prices"], PRICES),
    "a loss of one's own": (FAULTS["output_mismatch: logits in an own loss, clothes"], CLOTHES),
    "broadcast in a class": (FAULTS["broadcast: a loss, prices"], PRICES),
    "broadcast in a lambda": (FAULTS["broadcast: a function, prices"], PRICES),
    "broadcast in a metric": (
        FAULTS["broadcast: a metric, clusters"],
        "model.history.history['right'][-1] > 0.9",
    ),
    "untracked": (FAULTS["untrained_weights: a tf.Variable, prices"], PRICES),
    "frozen": (FAULTS["untrained_weights: all frozen, incomes"], INCOMES),
    "no new compile": (
        FAULTS["untrained_weights: no new compile, clusters"],
        "len(model.optimizer.variables) == 10",
    ),
    "a column": (FAULTS["unscaled_input: a column, clusters"], CLASSES),
    "scaled twice": (
        FAULTS["unscaled_input: scaled twice, clothes"],
        CLOTHES.replace("0.55", "0.45"),
    ),
    "sorted": (FAULTS["split_skew: sorted, clusters"], CLASSES),
    "a sorted table": (
        FAULTS["split_skew: sorted, clusters"].replace(
            "#model", "x = pd.DataFrame(x, dtype=float).astype({0: bool})"
        ),
        CLASSES,
    ),
    "reshuffled": (FAULTS["split_leak: reshuffled, clothes"], APART),
    "reshuffled without a seed": (
        FAULTS["split_leak: reshuffled, clothes"]
        .replace("keras.utils.set_random_seed(0)", "")
        .replace(".shuffle(3200)", ""),
        APART,
    ),
    "dead": (FAULTS["dead_units: a bias, clusters"], CLASSES),
    "vanishing": (FAULTS["vanishing_gradient: sigmoids, clusters"], CLASSES.replace("0.9", "0.8")),
    "shuffled apart": (FAULTS["not_learning: shuffled apart, clothes"], CLOTHES),
    "a low rate": (FAULTS["not_learning: a low rate, clusters"], CLASSES),
    "diverging": (
        changed("prices", "keras.optimizers.Adam(0.002)", "keras.optimizers.SGD(2.0)"),
        PRICES,
    ),
}


def ending(test):
    return f'print("RESULT", bool({test}))\n'


def only_finding(bench):
    (finding,) = bench.debug(budget=UNHURRIED).findings
    return finding


@pytest.mark.parametrize("name", helpers.long_except(list(SCRIPTS), "mse on class numbers"))
def test_the_patched_script_has_lost_its_fault(name, tmp_path):
    text, test = SCRIPTS[name]
    (script := tmp_path / "train.py").write_text(text + ending(test))
    with wb.Workbench.from_script(script) as bench:
        finding = only_finding(bench)
    assert (finding.is_checked, ";" in finding.change) == (True, False), finding.message
    subprocess.run(
        ["patch", "-p0", "--fuzz=0"], input=finding.change.encode(), cwd=tmp_path, check=True
    )
    assert in_new_process(printed_by, script) == ["RESULT True"], finding.change


def cells_of(text, test):
    first, _, rest = text.strip().partition("hidden = ")
    making, _, training = f"hidden = {rest}".partition("model.compile")
    return [first.strip(), making.strip(), f"model.compile{training}".strip(), ending(test)]


@pytest.mark.long
@pytest.mark.parametrize("name", ["two edits", "a column"])
def test_the_snippets_of_a_notebook(name, tmp_path):
    cells = cells_of(*SCRIPTS[name])
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))),
        tmp_path / "n.ipynb",
    )
    with wb.Workbench.from_script(tmp_path / "n.ipynb") as bench:
        finding = only_finding(bench)
    assert in_new_process(printed_by_cells, with_snippets(cells, finding.change)) == [
        "RESULT True"
    ], finding.message


def debugged_live(start_kernel, folder, cells):
    """Run the cells with a Workbench in the place of fit, and return the finding."""
    before, _, arguments = cells[2].partition("model.fit(")
    with start_kernel(folder) as kernel:
        for cell in (*cells[:2], before):
            kernel.run(cell)
        kernel.run(f"import json, workbench as wb\nbench = wb.Workbench(model, {arguments}")
        shown = "print(json.dumps([finding.message, finding.change]))"
        return json.loads(
            kernel.run(f"(finding,) = bench.debug(budget=200).findings\n{shown}").splitlines()[-1]
        )


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["mse on class numbers", "a loss by its name", "broadcast in a class", "a column"]
)
def test_the_snippets_for_live_objects(name, tmp_path, start_kernel):
    cells = cells_of(*SCRIPTS[name])
    message, change = debugged_live(start_kernel, tmp_path, cells)
    assert change.startswith("# Checked on the snapshot"), message
    assert in_new_process(printed_by_cells, with_snippets(cells, change)) == ["RESULT True"], change


@pytest.mark.long
def test_an_edit_that_live_objects_cannot_try_is_advice(tmp_path, start_kernel):
    cells = cells_of(FAULTS["untrained_weights: a tf.Variable, clusters"], "True")
    message, change = debugged_live(start_kernel, tmp_path, cells)
    assert (change, "could not be tried on live objects" in message, "not run" in message) == (
        "",
        True,
        True,
    )


@pytest.mark.parametrize(
    ("old", "new", "words"),
    helpers.long_except(
        [
            (
                "validation_split=0.2)",
                "validation_split=0.2)\nassert model.loss == 'mse'",
                "AssertionError",
            ),
            (
                "#model",
                "model.layers[-1].activation = keras.activations.linear",
                "the edited script",
            ),
            (
                'layers.Dense(6, name="top")',
                "layers.Dense.from_config({'units': 6})",
                "no call of a Keras layer",
            ),
        ],
        0,
    ),
    ids=["it breaks a later line", "a later line undoes it", "it has no place"],
)
def test_a_patch_that_does_not_work_is_withheld_and_the_advice_is_marked(take, old, new, words):
    finding = with_remedy_tried(take(SQUARES.replace(old, new)))
    assert (finding.kind, finding.change, finding.is_checked) == ("output_mismatch", "", False)
    assert (words in finding.message, finding.message.endswith("not run in your code.")) == (
        True,
        True,
    ), finding.message


@pytest.mark.long
def test_the_loss_of_a_loop(take):
    low = "layers.Dense(1, bias_initializer=keras.initializers.Constant(-5))"
    finding = only_finding(
        take(
            loops.WITH_A_STEP.replace("from_logits=True", "").replace("layers.Dense(1)", low)
            + loops.EPOCHS
        )
    )
    assert "BinaryCrossentropy(from_logits=True)" in finding.change, finding.message


@pytest.mark.long
def test_clipping_is_the_patch_where_no_rate_helps(tmp_path):
    fixed = (
        "class Fixed(keras.optimizers.SGD):\n    def update_step(self, g, v, rate):\n       "
        " v.assign_sub(0.1 * g)"
    )
    text = changed(
        "prices", "#model", fixed, "keras.optimizers.Adam(0.002)", "Fixed()", "#data", "y *= 30"
    )
    (script := tmp_path / "train.py").write_text(text + ending(PRICES))
    with wb.Workbench.from_script(script) as bench:
        finding = only_finding(bench)
    assert (finding.fix, "global_clipnorm = 1.0" in finding.change) == (None, True), finding.message
    subprocess.run(
        ["patch", "-p0", "--fuzz=0"], input=finding.change.encode(), cwd=tmp_path, check=True
    )
    assert in_new_process(printed_by, script) == ["RESULT True"]


@pytest.mark.quick
def test_a_sketch_says_that_it_was_not_run():
    sketch = wb.Finding(
        kind="python_map", severity="info", name="f", message="Slow.", change=".batch(8).map(f)"
    )
    fields = {
        "config": wb.Config(),
        "snapshot": helpers.SNAPSHOT,
        "machine": helpers.MACHINE,
        "seconds": 1.0,
    }
    for kind in ("diagnosis", "debug"):
        shown = str(
            wb.Diagnosis(**fields, started=helpers.SNAPSHOT.taken, kind=kind, findings=[sketch])
        )
        assert "which was not run" in shown
