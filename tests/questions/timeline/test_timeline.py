"""Sleeps give each line a least time. A busy machine can only add to that."""

import json
import math
import threading

import nbformat
import pytest
from click.testing import CliRunner

import workbench as wb
from tests import helpers
from tests.helpers import LONG, files_in, kinds, line_of
from workbench.cli import main
from workbench.measure.options import Progress
from workbench.questions.timeline import run


@pytest.fixture
def timeline(tmp_path):
    """The timeline of a script made of the prelude and this body, which runs only once."""

    def measure(body, budget=60, **options):
        with wb.Workbench._from_text_of(helpers.script(tmp_path, body), []) as bench:
            return bench.timeline(budget, **options)

    return measure


@pytest.fixture
def cut_at_once(monkeypatch):
    """Everything is cut as soon as it can be, and no slow machine can end the run early."""
    plan = run.TimingPlan
    monkeypatch.setattr(run, "TimingPlan", lambda aim, limit: plan(aim=0.1, limit=limit))
    monkeypatch.setattr(run, "_LEAST_RUN_SECONDS", math.inf)


def part_at(found, words, kind=None):
    (part,) = (p for p in found.parts if words in p.text and kind in {None, p.kind})
    return part


SLEEPER = """
class Sleeper(keras.utils.PyDataset):
    def __init__(self, length, seconds):
        super().__init__()
        self.length, self.seconds = length, seconds
    def __len__(self):
        return self.length
    def __getitem__(self, index):
        time.sleep(self.seconds)
        return x[:8], y[:8]
"""


def test_each_kind_of_line_is_listed_with_its_calls_and_no_file_changes(timeline, tmp_path):
    (tmp_path / "loading.py").write_text("import time\n\ndef load():\n    time.sleep(1.5)\n")
    (tmp_path / "slow_import.py").write_text("import time\ntime.sleep(0.5)\n")
    (tmp_path / "model.keras").write_text("the last run's model")
    body = """
        import loading, slow_import
        loading.load()
        model = small()
        model.fit(x, y, epochs=2, verbose=0)
        for _ in range(3):
            model.evaluate(x, y, verbose=0)
        model.predict(x, verbose=0)
        for _ in range(4):
            model.train_on_batch(x, y)
        model.save("model.keras")
    """
    helpers.script(tmp_path, body)
    before = files_in(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        found = timeline(body)
    assert files_in(tmp_path) == before
    assert (found.status, found.left_out) == ("ok", [])
    counted = [(part.kind, part.calls) for part in found.parts if part.calls]
    assert counted == [("fit", 1), ("evaluate", 3), ("predict", 1), ("loop", 4), ("save", 1)]
    assert found.parts[0].kind == "imports"
    loading = part_at(found, "time.sleep(1.5)")
    assert (loading.kind, loading.file, loading.line) == ("python", str(tmp_path / "loading.py"), 4)
    assert loading.seconds > 1
    assert part_at(found, "time.sleep(0.5)").file.endswith("slow_import.py")
    assert found.total == pytest.approx(sum(part.seconds for part in found.parts))
    assert found.interval[0] < found.total < found.interval[1]
    assert not any(part.scaled for part in found.parts)
    assert "train.py takes about" in str(found)


@pytest.mark.usefixtures("cut_at_once")
def test_long_fits_and_loops_are_scaled_up_and_what_follows_still_runs(timeline):
    found = timeline(
        SLEEPER
        + """
import itertools
model = small()
history = model.fit(Sleeper(1000, 0.02), validation_data=Sleeper(500, 0.02), epochs=50, verbose=0)
assert len(history.history["val_loss"]) == 50
for _ in enumerate(itertools.product(range(100), range(40))):
    for _ in range(500):
        model.predict_on_batch(x[:1])
step = 0
while step < 2_000_000:
    step += 2
    model.test_on_batch(x, y)
many = np.zeros((20_000_000, 4), "float32")
assert model.predict(many, batch_size=1, verbose=0).shape == (20_000_000, 1)
""",
        budget=600,
    )
    assert (found.status, found.left_out, found.warnings) == ("ok", [], [])
    fit = part_at(found, "model.fit")
    assert fit.calls == 1
    assert 0.7 * 1500 < fit.seconds < 20 * 1500
    assert fit.scaled > 0.95 * fit.seconds
    assert part_at(found, "predict_on_batch", "predict").calls == 100 * 40 * 500
    assert part_at(found, "test_on_batch", "evaluate").calls == 1_000_000
    assert part_at(found, "predict(many", "predict").scaled > 0
    (finding,) = (each for each in found.findings if each.kind == "call_overhead")
    assert "batch_size=256" in finding.change
    assert "was not run, but computed" in str(found)


@pytest.mark.usefixtures("cut_at_once")
def test_an_unknown_length_gives_a_rate_and_a_lower_bound(timeline):
    found = timeline(
        """
        model = small()
        optimizer = keras.optimizers.SGD()
        while True:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(x))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        """,
        budget=600,
    )
    (what,) = found.left_out
    assert what.startswith("the rest of the loop at train.py:")
    assert "rounds per second" in found.script.left_out[what]
    assert part_at(found, "while True", "loop").calls >= 2
    assert "takes at least" in str(found)


@pytest.mark.usefixtures("cut_at_once")
def test_early_stopping_gives_a_range(timeline):
    found = timeline(
        SLEEPER
        + """
stop = keras.callbacks.EarlyStopping("loss", patience=1, min_delta=9)
small().fit(Sleeper(1000, 0.02), epochs=1000, callbacks=[stop], verbose=0)
""",
        budget=600,
    )
    low, high = found.interval
    assert low < found.total / 50
    assert high > found.total > 0.7 * 20_000
    assert "depending on when it stops early" in str(found)
    assert (found.script.is_upper_bound, found.script.epochs) == (True, [1000])


@LONG
@pytest.mark.usefixtures("cut_at_once")
def test_the_epochs_after_a_cache_are_not_priced_as_the_first(timeline):
    found = timeline(
        """
        def load(a, b):
            return tf.ensure_shape(tf.numpy_function(lambda a: time.sleep(0.5) or a, [a], a.dtype), [None, 4]), b
        small().fit(rows.repeat(40).batch(1).map(load).cache(), epochs=100, verbose=0)
        """,  # noqa: E501
        budget=600,
    )
    first_epoch = 256 * 40 * 0.5
    assert 0.7 * first_epoch < found.total < 30 * first_epoch
    assert "after the cache" in found.left_out[0]


@LONG
def test_the_budget_ends_any_script_and_the_preparation_is_not_counted(timeline):
    found = timeline(
        """
        time.sleep(6)
        small().fit(x, y, verbose=0)
        time.sleep(3600)
        """,
        budget=5,
    )
    assert part_at(found, "time.sleep(6)").seconds > 5
    assert part_at(found, "small().fit").calls == 1
    assert "the time ran out" in found.script.left_out[found.left_out[-1]]


def test_a_script_that_fails_says_where_and_keeps_what_was_timed(timeline):
    found = timeline("small().predict_on_batch(x)\nprint(missing)")
    assert found.status == "failed"
    assert "train.py:16 with NameError" in found.message
    assert part_at(found, "predict_on_batch", "predict").calls == 1


@LONG
def test_a_shortened_model_is_sent_nowhere(timeline, tmp_path):
    found = timeline(
        """
        import subprocess
        small().fit(x, y, verbose=0)
        subprocess.run(["true"])
        """
    )
    assert found.status == "ok"
    assert "would run `true`" in found.script.left_out[found.left_out[0]]


def test_a_stop_keeps_what_was_timed(tmp_path):
    path = helpers.script(tmp_path, "small().predict_on_batch(x)\ntime.sleep(3600)")
    with wb.Workbench._from_text_of(path, []) as bench:
        task = run.timeline_task(bench._workload, 3600)
        cancel: threading.Event = task.options.limits.cancel

        def stop_at_first_report(progress: Progress):
            if progress.activity == "timing train.py":
                cancel.set()

        found = bench._session.run(task, stop_at_first_report)
    assert found.status == "cancelled"
    assert found.left_out == ["the rest of the script"]


@LONG
def test_a_notebook_is_timed_by_cell_from_the_command_line(tmp_path):
    cells = [helpers.PRELUDE, "%%time\ntime.sleep(2)", "small().fit(x, y, verbose=0)"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbformat.write(notebook, tmp_path / "train.ipynb")
    saved, report = tmp_path / "results.json", tmp_path / "report.html"
    words = ["timeline", tmp_path / "train.ipynb", "--save", saved, "--report", report]
    ran = CliRunner().invoke(main, list(map(str, words)))
    assert ran.exit_code == 0, ran.output
    (found,) = wb.load(saved).results
    assert part_at(found, "small().fit").place.startswith("cell 3, line 1")
    assert part_at(found, "time.sleep(2)").place.startswith("cell 2, line 2")
    assert "The script by line" in report.read_text()
    assert json.loads(saved.read_text())["results"][0]["kind"] == "timeline"


def test_live_objects_speak_only_of_this_fit():
    space = {}
    exec(helpers.PRELUDE, space)
    with wb.Workbench(space["small"](), space["x"], space["y"], epochs=3) as bench:
        found = bench.timeline()
    assert [part.kind for part in found.parts] == ["fit"]
    assert "This fit takes about" in str(found)


def test_an_array_that_grows_in_a_loop_gets_a_checked_patch(timeline):
    found = timeline(
        """
        windows = np.empty((0, 4000))
        for row in range(1100):
            windows = np.append(windows, [np.full(4000, row / 1100)], axis=0)
        small().fit(windows[:32, :4], y[:32], verbose=0)
        """,
        budget=3600,
    )
    (finding,) = found.findings
    assert finding.kind == "slow_python"
    assert "np.append" in line_of(finding)
    assert finding.seconds >= part_at(found, "np.append").seconds
    assert "square" in finding.message
    assert finding.is_checked
    assert ".append(" in finding.change


@LONG
def test_a_search_that_keeps_its_models_is_named_with_its_count(timeline):
    found = timeline(
        """
        def score(width):
            model = small(keras.Input((4,)), layers.Dense(width), layers.Dense(width))
            return model.fit(x, y, batch_size=128, verbose=0).history["loss"][-1]
        for width in range(3000, 3007):
            score(width)
        """,
        budget=3600,
    )
    assert set(kinds(found)) == {("repeated_fit", "fit"), ("model_buildup", "fit")}
    by_kind = {finding.kind: finding for finding in found.findings}
    assert "runs 7 times" in by_kind["repeated_fit"].message
    assert "Tracing anew costs" in by_kind["repeated_fit"].message
    assert by_kind["model_buildup"].is_checked
    assert "+    keras.backend.clear_session()" in by_kind["model_buildup"].change


@pytest.mark.quick
def test_a_bad_budget_is_refused(plain):
    with pytest.raises(ValueError, match="budget"):
        plain.timeline("soon")
