"""`review`: its plan on real scripts, its command, and the manual's tutorial."""

import json
import re
import shlex
import subprocess
import sys

import nbformat
import pytest
from click.testing import CliRunner

import workbench as wb
from tests import helpers
from tests.questions.debug.own_runs import FAULTS, in_keras_2
from tests.views.test_answers import COMMON
from workbench.cli import main
from workbench.questions.review import run
from workbench.questions.tune import run as tune
from workbench.questions.tune.space import read_knobs

# It waits in `np.append` and in `predict`, so that both are the largest costs on any machine.
TWO_COSTS = """
keras.utils.set_random_seed(0)
wide = np.empty((0, 8000))
for number in range(1100):
    wide = np.append(wide, [np.full(8000, number)], axis=0)
model = small(optimizer=keras.optimizers.Adam(0.05))
model.fit(x, y, epochs=2, verbose=0)
total = wide.sum()
for row in x[:90]:
    total += model.predict(row[None], verbose=0)[0, 0]
print(round(float(total), 2))
"""


def invoked(*words):
    return CliRunner().invoke(main, ["review", *map(str, words)], catch_exceptions=False)


def printed_by(script):
    return subprocess.check_output([sys.executable, script], text=True, stderr=subprocess.DEVNULL)


@pytest.fixture
def only_calls(monkeypatch):
    """No race among the knobs of a step, whose outcome would depend on the machine."""
    monkeypatch.setattr(tune, "read_knobs", lambda _: read_knobs(["direct_calls"]))


@pytest.mark.timeout(900)
def test_one_patch_mends_a_slow_line_and_the_calls_and_prints_the_same(tmp_path, only_calls):
    script = helpers.script(tmp_path, TWO_COSTS)
    original = script.read_text()
    saved = tmp_path / "review.json"
    result = invoked(script, "--apply", "--confirm", "--json", "--budget", 300, "--save", saved)
    answer = json.loads(result.stdout)
    assert (result.exit_code, answer["has_fault"]) == (0, False), result.output
    lines = {each["kind"]: original.splitlines()[each["line"] - 1] for each in answer["findings"]}
    assert ("np.append" in lines["slow_python"], "predict" in lines["call_overhead"]) == (
        True,
        True,
    )
    saves = sum(each["saves"] or 0 for each in answer["findings"])
    assert 0.5 < saves / (answer["seconds_before"] - answer["seconds_after"]) < 1.001

    assert ("np.append" in script.read_text(), "predict_on_batch" in script.read_text()) == (
        False,
        True,
    )
    assert (tmp_path / "train.py.orig").read_text() == original
    before, after = answer["full_runs"]
    assert before["printed"] == after["printed"] == printed_by(script).strip()
    assert before["scores"] == pytest.approx(after["scores"])
    assert (before["seconds"], after["seconds"]) == (
        answer["seconds_before"],
        answer["seconds_after"],
    )
    (loaded,) = wb.load(saved).results
    assert str(loaded).startswith(answer["headline"])


@pytest.mark.parametrize("keras_2", helpers.long_except([False, True], False))
def test_a_fault_comes_first_and_nothing_is_applied(tmp_path, keras_2):
    text = FAULTS["equality"].text
    (script := tmp_path / "train.py").write_text(in_keras_2(text) if keras_2 else text)
    files = helpers.files_in(tmp_path)
    result = invoked(script, "--apply", "--recipe")
    assert (result.exit_code, helpers.files_in(tmp_path)) == (1, files)
    assert result.stdout.startswith("train.py has a fault.")
    assert "+model.compile(" in result.stdout
    assert "BinaryAccuracy" in result.stdout


def test_a_stall_without_a_cause_is_a_warning_and_an_interrupt_keeps_the_timeline(
    take, monkeypatch
):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(run._Plan, "tune", interrupted)
    with pytest.warns(RuntimeWarning, match="hardly better than a constant"):
        review = take("small().fit(x * 0, y, epochs=2)").review()
    assert (review.status, review.has_fault, review.code) == ("cancelled", False, "")
    assert review.seconds_before == review.script.total
    assert re.match(r"train.py takes about .* Stopped before it finished", str(review))
    assert "Not tried: some or all of the knobs" in str(review)


@pytest.mark.filterwarnings("ignore:It seemed faster")
def test_a_gain_that_was_not_confirmed_gets_a_second_search_and_then_a_warning(take, monkeypatch):
    searches = []

    def without_a_winner(options, _on_progress, seconds, *_):
        searches.append(seconds)
        baseline = helpers.made_up_trial()
        return wb.Tuning(
            **COMMON,
            budget=seconds,
            baseline=baseline,
            best=baseline,
            trials=[helpers.made_up_trial(2.0, "inconclusive", {"steps_per_execution": 8})],
            untried=["steps_per_execution", "xla"],
        )

    monkeypatch.setattr(run, "tune_known_script", without_a_winner)
    body = "small(optimizer=keras.optimizers.Adam(0.05)).fit(x, y, batch_size=4, epochs=15)"
    review = take(body).review(budget=600)
    assert (len(searches), review.code) == (2, "")
    assert "It seemed faster with 8 steps per call, but that was not confirmed" in str(review)
    assert "`xla`, for lack of time." in review.not_tried


def test_confirm_needs_a_script():
    names = {}
    exec(helpers.PRELUDE, names)
    bench = wb.Workbench(names["small"](), names["x"], names["y"])
    with bench, pytest.raises(ValueError, match="live objects have none"):
        bench.review(confirm=True)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_under_the_magic_the_patch_takes_the_place_of_the_cell(start_kernel, tmp_path):
    with start_kernel(tmp_path) as kernel:
        kernel.run(f"%load_ext workbench\n{helpers.PRELUDE}")
        kernel.run(
            "%%workbench bench\n"
            "model = small(optimizer=keras.optimizers.Adam(0.02), run_eagerly=True)\n"
            "model.fit(x, y, batch_size=8, epochs=30)"
        )
        shown = kernel.run("print(bench.review(budget=40))")
    assert re.match(r"This fit: .* → .*, with the same results", shown), shown
    assert "The training step runs eagerly" in shown
    assert re.search(r"# In the place of .*cell", shown), shown


@pytest.mark.timeout(900)
def test_the_tutorial(tmp_path, monkeypatch, only_calls):
    monkeypatch.chdir(tmp_path)
    page = helpers.ROOT / "docs" / "tutorial.md"
    cells = list(map(nbformat.v4.new_code_cell, helpers.examples(page, "python")))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "incomes.ipynb")
    (command,) = helpers.examples(page, "sh")
    result = CliRunner().invoke(main, shlex.split(command)[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "predict_on_batch" in nbformat.read("incomes.ipynb", 4).cells[2].source
    assert nbformat.read("incomes.orig.ipynb", 4).cells[2].source == cells[2].source
    report = (tmp_path / "review.html").read_text()
    for words in ("with the same results", "Calling the model directly", "Confirmed: both"):
        assert (result.stdout.count(words), report.count(words)) == (1, 1), words
