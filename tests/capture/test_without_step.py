"""Scripts that use Keras and give no step, and the training at a given line."""

import nbformat
import pytest

import workbench as wb
from tests import helpers
from tests.capture import loops
from workbench.bench import snapshot_folder
from workbench.capture.workload import ProcessEnvironment, Script, Workload
from workbench.measure.intake import capture_in_worker
from workbench.protocol.calls import CaptureScript

NEVER = "\nraise SystemError('it went on')"
STEPLESS = {
    "on batches": (
        "model = small()\nwhile True:\n    model.train_on_batch(x, y)",
        "train_on_batch",
    ),
    "predict": ("small().predict(x)", "calls `predict` at train.py:15"),
    "evaluate": ("small().evaluate(x, y)", "calls `evaluate`"),
    "calls": ("model = small()\nwhile True:\n    model(x)", "calls a model at train.py:17"),
    "a connection": (
        "import sqlite3\ndb = sqlite3.connect(':memory:')\n"
        "def batches():\n    while db:\n        yield x, y\nsmall().fit(batches())",
        "uses `db`, a sqlite3.Connection",
    ),
    "within a graph": (
        loops.WITH_A_STEP
        + "@tf.function\ndef run():\n    for a, b in train:\n        train_step(a, b)\nrun()",
        "is in no Python loop",
    ),
}


def workload_of(bench):
    return Workload.open(bench._session.folder)


@pytest.mark.parametrize("name", helpers.long_except(list(STEPLESS), "on batches", "a connection"))
def test_the_script_is_taken_and_the_reason_is_kept(take, name):
    body, reason = STEPLESS[name]
    bench = take(body + NEVER)
    with pytest.raises(wb.WorkloadError, match=reason):
        workload_of(bench).capabilities.require("step")
    with pytest.raises(wb.WorkloadError, match=reason):
        _ = bench.model
    assert reason in bench._session.unavailable["batch_size"]


def test_a_notebook_has_all_its_cells_and_modules(tmp_path):
    cells = [helpers.PRELUDE + "import sizes", "small().predict(x)", "ls", "%time print(sizes.N)"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbformat.write(notebook, tmp_path / "a.ipynb")
    fingerprints = set()
    for size in (1, 22):
        (tmp_path / "sizes.py").write_text(f"N = {size}\n")
        with wb.Workbench.from_script(tmp_path / "a.ipynb") as bench:
            origins = workload_of(bench).origins
            fingerprints.add(bench._session.snapshot.fingerprint)
    assert list(origins.typed.values()) == [cells[0], cells[1], cells[3]]
    assert origins.sources[origins.modules["sizes"]] == "N = 22\n"
    assert len(fingerprints) == 2


FOLLOWED = {
    "a fit": "model.predict(x)\nmodel.train_on_batch(x, y)\nmodel.fit(x, y)",
    "in the next round": "for n in range(3):\n    if n: model.fit(x, y)\n    model.predict(x)",
    "in a module": "model.predict(x)\nimport trainer\ntrainer.run(model, x, y)",
}


@pytest.mark.parametrize("name", helpers.long_except(list(FOLLOWED), "in the next round"))
def test_a_training_after_a_prediction_is_taken(take, tmp_path, name):
    (tmp_path / "trainer.py").write_text("def run(model, x, y):\n    model.fit(x, y)\n")
    assert workload_of(take("model = small()\n" + FOLLOWED[name])).capabilities.has_fit


SEVERAL = f"""{loops.WITH_A_STEP}
for a, b in train: train_step(a, b)
small().fit(x, y, 8, epochs=10**4, verbose=0)
for epoch in range(5):  # wanted loop
    for a, b in rows.batch(128): train_step(a, b)
small().fit(x, y, 64)  # wanted fit
"""


@pytest.mark.parametrize(
    ("mark", "index", "batch_size"), [("wanted fit", 1, 64), ("wanted loop", 2, 128)]
)
def test_the_training_at_a_line_is_taken(tmp_path, mark, index, batch_size):
    path = helpers.script(tmp_path, SEVERAL)
    line = path.read_text().partition(mark)[0].count("\n") + 1
    script = Script(path, [], 0, ProcessEnvironment(), training_at=(str(path), line))
    with snapshot_folder() as folder:
        workload = capture_in_worker(CaptureScript(script, skip_earlier=True), "", folder)
    with wb.Workbench._from_workload(workload):
        assert workload.script.fit_index == index
        assert workload.description.written.batch_size == batch_size
