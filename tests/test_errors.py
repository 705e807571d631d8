"""Our faults look like ours, the user's like theirs, and neither loses its traceback."""

import json
import logging

import keras
import pytest
import tensorflow as tf
from click.testing import CliRunner

import workbench as wb
from tests import helpers
from workbench.capture.origins import Origins
from workbench.cli import main
from workbench.measure import statistics
from workbench.measure.arguments import read_options
from workbench.questions.debug.run import first_look
from workbench.worker import explain
from workbench.worker.rewrites import proof

pytestmark = pytest.mark.quick

# It plants a bug in our timing code, in the worker that traces this layer.
BREAKS_OUR_CODE = """
    class Planting(layers.Layer):
        def call(self, a):
            vars(sys.modules["workbench.worker.timing.turns"]).pop("whole_epochs", None)
            return a
    small(Planting()).fit(x, y)
"""
FAILS_BY_ITSELF = """
    class Own(layers.Layer):
        def call(self, a):
            print("about to look it up")
            return {}["missing"]
    small(Own()).fit(x, y)
"""
OURS = "Internal error in tf-workbench at workbench/"


def run(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


@pytest.fixture
def bug_in_the_kernel(monkeypatch):
    # A ValueError, as bad input raises.
    monkeypatch.setattr(statistics, "_rate", lambda _: float("not a rate"))


def test_a_bug_in_a_worker_is_ours_in_every_question(take, caplog):
    bench = take(BREAKS_OUR_CODE)
    for failed in (bench.compare().baseline, bench.diagnose()):
        assert (failed.status, failed.is_internal_error) == ("failed", True)
        assert failed.message.startswith(f"{OURS}worker/timing/turns.py:")
        assert ("NameError" in failed.message, "Run debug" in failed.message) == (True, False)
        assert "in _take_epoch_turns" in failed.details
    assert {record.levelname for record in caplog.records if "NameError" in record.message} == {
        "ERROR"
    }


def breaking(module, name):
    """Return a script whose model, when a worker restores it, removes a name from our module."""
    return f"""
        def plant():
            vars(sys.modules.get("workbench.{module}", os)).pop("{name}", None)
        class Planting:
            def __reduce__(self):
                return plant, ()
        model = small()
        model.planting = Planting()
        model.fit(rows.map(lambda a, b: (a, b)).batch(32))
    """


def test_a_bug_in_a_part_of_diagnose_fails_it(take):
    failed = take(breaking("questions.diagnose.worker.inspection", "Inspection")).diagnose()
    assert (failed.status, failed.is_internal_error, failed.message.startswith(OURS)) == (
        "failed",
        True,
        True,
    )


def test_a_bug_in_the_examination_fails_debug_and_the_first_look(take):
    bench = take(breaking("questions.debug.worker.learning.trace", "predictor_of"))
    failed = bench.debug()
    assert (failed.status, failed.is_internal_error, failed.message.startswith(OURS)) == (
        "failed",
        True,
        True,
    )
    with pytest.raises(wb.WorkloadError, match=OURS) as caught:
        first_look(read_options(bench._session.workload), lambda _: None)
    assert caught.value.is_internal_error


def test_a_first_look_at_data_that_fails_is_the_users_error(take):
    bench = take(
        "small().fit(rows.map(lambda a, b: (a * tf.debugging.check_numerics(b / 0, 'odd'),"
        " b)).batch(8))"
    )
    with pytest.raises(wb.WorkloadError, match="odd") as caught:
        first_look(read_options(bench._session.workload), lambda _: None)
    assert not caught.value.is_internal_error


@pytest.mark.parametrize(
    "generated",
    [
        "undefined_name",
        "def f(:",
        "keras.layers.NoSuchLayer()",
        "tf.reduce_max(tf.ones(2), no_such_option=1)",
        "tf.ones(2) + tf.ones(3)",
        (
            "next(iter(tf.data.Dataset.range(2).map(lambda a: tf.numpy_function(lambda b:"
            " b.no_such, [a], tf.int64))))"
        ),
    ],
)
def test_an_error_in_generated_code_is_no_reason_to_ignore_a_knob(generated):
    with pytest.raises(Exception) as caught, proof.failing_as("the model fails"):
        proof.run_code(generated)
    assert not isinstance(caught.value, proof.Unproven)
    assert explain.failure(caught.value, wb.Config(), Origins()).is_internal_error


@pytest.mark.parametrize(
    "generated", ["own()", "layer(tf.ones((2, 5)))", "next(iter(rows.map(lambda a: own())))"]
)
def test_an_error_of_the_users_code_under_generated_code_is_a_reason(generated):
    layer = keras.layers.Dense(1)
    layer.build((None, 3))
    names = {"own": lambda: {}["missing"], "layer": layer, "rows": tf.data.Dataset.range(2)}
    with (
        pytest.raises(proof.Unproven, match="the model fails"),
        proof.failing_as("the model fails"),
    ):
        proof.run_code(generated, names)


def test_a_wrong_call_of_a_library_in_a_proof_is_ours(monkeypatch):
    monkeypatch.setattr(tf.nest, "flatten", tf.nest.assert_same_structure)
    with pytest.raises(RuntimeError) as caught, proof.failing_as("the model fails"):
        proof.few_rows(tf.ones(2))
    assert explain.is_internal(caught.value)


def test_a_bug_in_a_worker_has_its_own_exit_status(tmp_path):
    result = run("compare", helpers.script(tmp_path, BREAKS_OUR_CODE))
    assert (result.exit_code, OURS in result.stdout, "Traceback" in result.output) == (
        70,
        True,
        False,
    )


def test_a_bug_while_the_snapshot_is_taken_is_ours(take):
    with pytest.raises(wb.WorkloadError, match=f"{OURS}capture/live.py") as caught:
        take('del sys.modules["workbench.capture.live"].describe; small().fit(x, y)')
    assert (caught.value.is_internal_error, "NameError" in caught.value.details) == (True, True)


def test_the_users_error_is_theirs_and_keeps_its_traceback_and_log_out_of_the_file(take, tmp_path):
    bench = take(FAILS_BY_ITSELF)
    failed = bench.compare().baseline
    assert (failed.status, failed.is_internal_error, "Internal" in failed.message) == (
        "failed",
        False,
        False,
    )
    assert ('return {}["missing"]' in failed.details, "about to look it up" in failed.details) == (
        True,
        True,
    )
    path = bench.save(tmp_path / "runs.json")
    assert "about to look it up" not in path.read_text()
    assert wb.load(path).results == bench.results

    content = json.loads(path.read_text())
    content["results"][0]["baseline"]["details"] = "it would be lost on saving again"
    path.write_text(json.dumps(content))
    with pytest.raises(ValueError, match="impossible details"):
        wb.load(path)
    with pytest.raises(wb.WorkloadError, match="KeyError") as caught:
        bench.fit(epochs=1)
    assert (caught.value.is_internal_error, 'return {}["missing"]' in caught.value.details) == (
        False,
        True,
    )


@pytest.mark.parametrize(
    "body",
    [
        (
            "class Own(keras.Sequential):\n    def train_step(self): pass\nm ="
            " Own([layers.Dense(1)])\nm.compile(); m.fit(x, y)"
        ),
        "small().fit(x[:, :3], y)",
    ],
    ids=["a wrong signature, raised in our frame", "raised in Keras alone"],
)
def test_a_mistake_without_a_frame_of_the_users_is_still_theirs(take, body):
    failed = helpers.burst(take(body))
    assert (failed.status, failed.is_internal_error) == ("failed", False), failed.message


def test_a_crash_keeps_the_workers_log(take):
    failed = helpers.burst(
        take(
            FAILS_BY_ITSELF.replace('{}["missing"]', "os.abort()").replace(
                'up")', 'up", flush=True)'
            )
        )
    )
    assert (
        "about to look it up" in failed.details,
        "Fatal Python error: Aborted" in failed.details,
    ) == (True, True)
    assert 'Its last words: "about to look it up"' in failed.message


def test_a_script_that_fails_before_its_fit_keeps_its_traceback(take):
    with pytest.raises(wb.WorkloadError) as caught:
        take("1 / 0")
    assert (caught.value.is_internal_error, "    1 / 0" in caught.value.details) == (False, True)


def test_a_bug_in_the_kernel_is_no_bad_input_and_verbose_shows_where(
    plain_script, bug_in_the_kernel
):
    quiet, loud = (
        run("compare", plain_script, "--effort=0.1", *flags) for flags in ([], ["--verbose"])
    )
    assert (quiet.exit_code, loud.exit_code) == (70, 70)
    assert (f"{OURS}measure/statistics.py" in quiet.stderr, quiet.output.count("\n")) == (True, 1)
    assert ("Traceback" in loud.stderr, "Burst under Config()" in loud.stderr) == (True, True)
    assert logging.getLogger("workbench").level == logging.NOTSET  # the flag ends with its command


def test_verbose_shows_a_workers_traceback_also_before_the_commands_name(tmp_path):
    result = run("--verbose", "compare", helpers.script(tmp_path, FAILS_BY_ITSELF))
    assert (result.exit_code, 'return {}["missing"]' in result.stderr) == (1, True)


def test_the_panel_folds_the_traceback_of_a_bug_and_goes_on(plain, bug_in_the_kernel, monkeypatch):
    panel = plain.panel()
    panel.run()
    assert panel.wait(100)
    assert (
        OURS in panel._view.sentence.value,
        "The full traceback" in panel._view.sentence.value,
    ) == (True, True)
    monkeypatch.undo()
    panel.run()
    assert panel.wait(100)
    assert "As written, the model trains" in panel._view.sentence.value
