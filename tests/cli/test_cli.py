import dataclasses
import os
import signal
import subprocess
import sys
import threading

import pytest
from click.testing import CliRunner

import workbench as wb
import workbench.bench
from tests import helpers
from workbench.cli import main
from workbench.cli.exiting import exit_status
from workbench.questions.scale import run as scale

FILES = ["--save", "runs.json", "--report", "report.html"]
# Its fingerprint covers a class, a global, a function and a shuffle.
WITH_ARGUMENTS = """
    print("chatter")
    keras.utils.set_random_seed(0)
    SCALE = 2
    class Scaled(layers.Layer):
        def call(self, x):
            return x * SCALE
    train = rows.shuffle(256).map(lambda a, b: (a, b)).batch(int(sys.argv[2]))
    small(keras.Input((4,)), Scaled()).fit(train)
"""


def run(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def assert_the_saved_results_give_the_same_report(folder):
    assert run("report", folder / "runs.json").exit_code == 0
    assert (folder / "runs.html").read_text() == (folder / "report.html").read_text()


@pytest.fixture(scope="module")
def long_job(tmp_path_factory):
    body = "model = small()\nmodel.fit(x, y, batch_size=16, epochs=999)\n"
    return helpers.script(tmp_path_factory.mktemp("long_job"), body)


@pytest.fixture
def open_once(monkeypatch):
    """Have the next command use a copy of the snapshot that was taken once of this script."""

    def prepare(path):
        bench = helpers.from_shared_snapshot(path)
        monkeypatch.setattr(wb.Workbench, "from_script", lambda *_, **__: bench)
        return path

    return prepare


def test_compare_save_and_report_as_a_process(tmp_path):
    path = helpers.script(tmp_path, WITH_ARGUMENTS, "my model.py")
    command = [sys.executable, "-m", "workbench", "compare", path, *FILES]
    command += ["--try", "batch-size=64, XLA=False", "--try", "bf16"]
    command += ["--effort=0.1", "--max-memory", "4 gb", "--", "--batch", "4"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (done.stderr, "chatter" in done.stdout) == ("", False)
    assert "batch 64" in done.stdout
    (comparison,) = wb.load(tmp_path / "runs.json").results
    assert comparison.baseline.effective.batch_size == 4
    assert [t.config for t in comparison.trials] == [
        wb.Config(batch_size=64, xla=False),
        wb.Config(precision="bf16"),
    ]
    assert_the_saved_results_give_the_same_report(tmp_path)
    # As after a restart, this process knows that one's model, data and machine as its own.
    with wb.Workbench.from_script(path, ["--batch", "4"]) as later:
        later.autosave(tmp_path / "runs.json")
        assert [later._session.mismatch(result) for result in later.results] == [""]


@pytest.mark.quick
def test_a_failing_baseline_exits_with_1():
    result = run("compare", helpers.CASES / "label_out_of_range.py")
    assert result.exit_code == 1
    assert "label value of 4" in result.output


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["compare", "SCRIPT", "--try", "batchsise=8"], "Did you mean 'batch_size'"),
        (["compare", "SCRIPT", "--try", "batch_size=0"], "1 or more"),
        (["compare", "SCRIPT", "--try", "device=gpu:7"], "There is no GPU:7"),
        (["compare", "SCRIPT", "--max-memory", "4"], "with its unit"),
        (["compare", "SCRIPT", "--save", "nowhere/runs.json"], "does not exist"),
        (["compare", "SCRIPT", "--save", "SCRIPT"], "same file"),
        (["tune", "SCRIPT", "--budget", "soon"], "number of seconds"),
        (["tune", "SCRIPT", "--knobs", "xla,prefech"], "Did you mean 'prefetch'"),
        (["check", "SCRIPT"], "Name the setting with --try"),
        (["diagnose", "SCRIPT", "--try", "xla", "--try", "cache"], "takes one --try"),
        (["compare", "nothing.py"], "no script"),
        (["report", "SCRIPT"], "is damaged, or is no results file"),
    ],
)
@pytest.mark.quick
def test_bad_input_gets_one_line(long_job, words, said):
    result = run(*(long_job if word == "SCRIPT" else word for word in words))
    assert result.exit_code == 2
    assert said in result.output
    assert result.output.count("\n") == 1


QUESTIONS = {
    "estimate": (["--epochs", "5000"], "5,000 epochs would take"),
    "diagnose": ([], "overhead"),
    "profile": (["--logdir", "traces"], "dense_1"),
    "code": (["--try", "batch_size=64"], "+model.fit(x, y, batch_size=64, epochs=999)"),
    "scale": (["--schemes", "all_reduce"], "all-reduce measured fastest"),
    "placement": (["--devices", "1"], "nothing crosses"),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_each_question_has_its_command(name, long_job, open_once, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scale, "_TURNS", 3)
    options, said = QUESTIONS[name]
    result = run(name, open_once(long_job), *options, *FILES)
    assert (result.exit_code, said in result.stdout) == (0, True), result.output
    assert_the_saved_results_give_the_same_report(tmp_path)


def answer_from_the_sample(monkeypatch, kind, **changes):
    """Have this question give a saved answer once its arguments are checked. List its calls."""
    sample = wb.load(helpers.ROOT / "tests" / "results" / "version-1-answers.json")
    (answer,) = (result for result in sample.results if result.kind == kind)
    make_task = getattr(workbench.bench, f"{kind}_task")
    asked = []

    def recorded_task(workload, *arguments):
        asked.append(arguments)
        own = dataclasses.replace(answer, snapshot=workload.snapshot, **changes)
        return dataclasses.replace(make_task(workload, *arguments), work=lambda *_: own)

    monkeypatch.setattr(workbench.bench, f"{kind}_task", recorded_task)
    return asked


@pytest.mark.parametrize(
    ("verdict", "status", "said"), [("learns", 0, "still learns"), ("worse", 1, "learns worse")]
)
def test_check_has_its_command(long_job, open_once, tmp_path, monkeypatch, verdict, status, said):
    monkeypatch.chdir(tmp_path)
    asked = answer_from_the_sample(monkeypatch, "check", verdict=verdict)
    options = ["--try", "lr=0.1", "--seeds", "2", "--epochs", "3", "--budget", "1min"]
    result = run("check", open_once(long_job), *options, *FILES)
    assert asked == [(wb.Config(learning_rate=0.1), 2, 60, 3, 300)]
    assert (result.exit_code, said in result.stdout) == (status, True), result.output
    assert_the_saved_results_give_the_same_report(tmp_path)


@pytest.mark.quick
def test_tune_reads_its_budget_and_its_knobs(long_job):
    words = [str(long_job), "--budget", "90s", "--knobs", "steps-per-execution; xla,cache"]
    given = main.commands["tune"].make_context("tune", words).params
    assert (given["budget"], given["knobs"]) == (90, ["steps_per_execution", "xla", "cache"])


def test_a_debug_that_ran_out_of_time_exits_with_4_and_still_says_what_fits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    asked = answer_from_the_sample(monkeypatch, "capacity")
    path = helpers.script(tmp_path, "small().fit(rows.repeat(100_000).batch(16))")
    result = run("debug", path, "--budget", "1", "--max-memory", "2GB", *FILES)
    assert result.exit_code == 4, result.output
    assert "the rest of the first epoch" in result.stdout
    assert (asked, "The largest batch" in result.stdout) == ([(2 * 10**9, None, 300)], True)
    assert_the_saved_results_give_the_same_report(tmp_path)
    complete = dataclasses.replace(wb.load("runs.json").results[0], unfinished=[])
    assert exit_status(complete) == 0


@pytest.mark.quick
def test_a_fault_exits_with_1():
    result = run("debug", helpers.CASES / "missing_cell.py")
    assert (result.exit_code, "Row 1500, column 5" in result.output) == (1, True)


def test_a_slower_version_exits_with_3_and_a_faster_one_with_0(tmp_path):
    body = """
        def wait(a):
            time.sleep(WAIT)
            return a
        def load(a, b):
            return tf.ensure_shape(tf.numpy_function(wait, [a], tf.float32), [128, 4]), b
        small().fit(rows.batch(128).map(load), epochs=1000)
    """
    quick, slow = (
        helpers.script(tmp_path, body.replace("WAIT", wait), f"{wait}.py")
        for wait in ("0.02", "0.15")
    )
    files = ["--report", tmp_path / "report.md", "--save", tmp_path / "runs.json"]
    result = run("compare", slow, "--against", quick, *files)
    assert (result.exit_code, "New 0.15.py is slower" in result.output) == (3, True), result.output
    assert "| old 0.02.py |" in (tmp_path / "report.md").read_text()
    (slower,) = wb.load(tmp_path / "runs.json").results
    faster = helpers.made_up_trial(7.0, "faster", snapshot=slower.trials[0].snapshot)
    reverse = dataclasses.replace(slower, trials=[faster])
    assert (reverse.is_of_versions, exit_status(slower), exit_status(reverse)) == (True, 3, 0)


def test_each_version_is_priced_at_its_own_epochs(tmp_path):
    old, new = (
        helpers.script(tmp_path, f"small().fit(x, y, epochs={n})", f"{n}.py") for n in (800, 80_000)
    )
    result = run(
        "compare", new, "--against", old, "--effort", "0.3", "--save", tmp_path / "runs.json"
    )
    (comparison,) = wb.load(tmp_path / "runs.json").results
    assert (comparison.baseline.job.epochs, comparison.trials[0].job.epochs) == (800, 80_000)
    assert (result.exit_code, "New 80000.py is slower" in result.output) == (3, True), result.output
    assert "for 80,000 epochs in the place of 800" in result.output


@pytest.mark.parametrize(
    ("name", "encoding", "newline"),
    [
        ("v2/train.py", "utf-8", "\n"),
        ("my train.py", "latin-1", "\r\n"),
        ('./ a "b" é.py', "utf-8-sig", "\n"),
    ],
)
def test_the_diff_patches_the_file_that_was_named(tmp_path, monkeypatch, name, encoding, newline):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "v2").mkdir()
    text = f"{helpers.PRELUDE}small().fit(rows.map(lambda a, b: (a, b)).batch(16))  # déjà vu\n"
    text = (
        f"# coding: latin-1\n{text}"
        if encoding == "latin-1"
        else f"import keras  # é\nassert keras\n{text}"
    )
    for path in ("train.py", name):
        (tmp_path / path).write_text(text, encoding, newline=newline)
    diff = run("code", name, "--try", "cache,allocator=pooled").stdout_bytes
    subprocess.run(["patch", "-p0", "--fuzz=0"], input=diff, check=True)
    assert (
        f".batch(16).cache())  # déjà vu{newline}".encode(encoding.removesuffix("-sig"))
        in (tmp_path / name).read_bytes()
    )
    assert (tmp_path / "train.py").read_text(encoding) == text


def test_ctrl_c_before_the_fit_exits_with_130(tmp_path, monkeypatch):
    path = helpers.script(tmp_path, "open('running', 'w').close(); time.sleep(200)")
    monkeypatch.chdir(tmp_path)

    def press_ctrl_c():
        if helpers.eventually((tmp_path / "running").exists, 120):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    threading.Thread(target=press_ctrl_c, daemon=True).start()
    try:
        result = run("compare", path, "--allow-writes")
    finally:
        signal.signal(signal.SIGINT, before)
    assert (result.stderr, result.exit_code) == ("Stopped.\n", 130)
    assert helpers.eventually(lambda: not helpers.live_workers())


@pytest.mark.parametrize(
    "given", [["--ip", "127.0.0.2"], ["--ip=127.0.0.2"], ["--ServerApp.ip=127.0.0.2"], []]
)
@pytest.mark.quick
def test_lab_gives_jupyter_one_address(tmp_path, monkeypatch, given):
    from jupyterlab.labapp import LabApp

    started = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(os, "execv", lambda _, words: started.extend(words[3:]))
    assert run("lab", *given).exit_code == 0
    server = LabApp.serverapp_class()
    server.parse_command_line(started)
    assert server.ip == ("127.0.0.2" if given else "127.0.0.1")


def test_tune_applies_its_change_and_keeps_each_original(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = helpers.script(
        tmp_path, "small(run_eagerly=True).fit(x, y, epochs=100)  # déjà vu\n", "my job.py"
    )
    path.write_bytes(original := path.read_bytes().replace(b"\n", b"\r\n"))
    path.chmod(0o750)
    (tmp_path / "my job.py.orig").write_text("older")
    done = run("tune", path, "--budget", "90s", "--knobs", "eager", "--apply", *FILES)
    assert (done.exit_code, "The original is my job.py.orig-2" in done.output) == (0, True), (
        done.output
    )
    assert b"run_eagerly=False" in path.read_bytes()
    assert path.read_bytes().count(b"\n") == path.read_bytes().count(b"\r\n")
    assert ((tmp_path / "my job.py.orig-2").read_bytes(), path.stat().st_mode & 0o777) == (
        original,
        0o750,
    )
    assert (tmp_path / "my job.py.orig").read_text() == "older"
    assert "eager" in done.stdout
    assert_the_saved_results_give_the_same_report(tmp_path)
