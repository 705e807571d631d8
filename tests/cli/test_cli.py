import functools
import os
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

import workbench as wb
from tests import helpers
from workbench.cli import main


def run(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def test_compare_save_and_report_as_a_process(tmp_path):
    path = helpers.script(
        tmp_path, "print('chatter'); small().fit(x, y, batch_size=int(sys.argv[2]))", "my model.py"
    )
    options = [
        "--try",
        "batch-size=64, XLA=False",
        "--try",
        "bf16",
        "--effort=0.1",
        "--max-memory",
        "4 gb",
    ]
    files = ["--save", "runs.json", "--report", "first.html"]
    command = [
        sys.executable,
        "-m",
        "workbench",
        "compare",
        path,
        *options,
        *files,
        "--",
        "--batch",
        "4",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (done.stderr, "chatter" in done.stdout) == ("", False)
    assert "batch 64" in done.stdout
    (comparison,) = wb.load(tmp_path / "runs.json").results
    assert comparison.baseline.effective.batch_size == 4
    assert [t.config for t in comparison.trials] == [
        wb.Config(batch_size=64, xla=False),
        wb.Config(precision="bf16"),
    ]
    assert run("report", tmp_path / "runs.json").exit_code == 0
    assert (tmp_path / "runs.html").read_text() == (tmp_path / "first.html").read_text()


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
def test_bad_input_gets_one_line(tmp_path, words, said):
    path = helpers.script(tmp_path, "small().fit(x, y)")
    result = run(*(path if word == "SCRIPT" else word for word in words))
    assert result.exit_code == 2
    assert said in result.output
    assert result.output.count("\n") == 1


def test_each_question_has_its_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = helpers.script(tmp_path, "model = small()\nmodel.fit(x, y, batch_size=16, epochs=999)\n")
    questions = {
        "estimate": (["--epochs", "5000"], "5,000 epochs would take"),
        "diagnose": ([], "overhead"),
        "profile": (["--logdir", "traces"], "dense_1"),
        "tune": (["--budget", "90s", "--knobs", "steps-per-execution"], "steps per call"),
        "check": (["--try", "lr=0.1", "--seeds", "2", "--epochs", "3"], "still learns"),
        "code": (["--try", "batch_size=64"], "+model.fit(x, y, batch_size=64, epochs=999)"),
        "debug": (["--max-memory", "2GB", "--budget", "1"], "The largest batch"),
        "scale": (["--schemes", "all_reduce"], "all-reduce measured fastest"),
        "placement": (["--devices", "1"], "nothing crosses"),
    }
    for name, (options, said) in questions.items():
        result = run(name, path, *options, "--save", "runs.json", "--report", "report.html")
        # As on a slow machine.
        ran_out = name == "debug" and wb.load("runs.json").results[0].is_incomplete
        assert (result.exit_code, said in result.stdout) == (4 if ran_out else 0, True), (
            result.output
        )
        assert run("report", "runs.json").exit_code == 0
        assert (tmp_path / "runs.html").read_text() == (tmp_path / "report.html").read_text()


def test_a_debug_that_ran_out_of_time_exits_with_4(tmp_path):
    body = "small().fit(rows.repeat(100_000).batch(16))"
    result = run("debug", helpers.script(tmp_path, body), "--budget", "1")
    assert (result.exit_code, "the rest of the first epoch" in result.output) == (4, True), (
        result.output
    )


@pytest.mark.quick
def test_a_fault_exits_with_1():
    result = run("debug", helpers.CASES / "missing_cell.py")
    assert (result.exit_code, "Row 1500, column 5" in result.output) == (1, True)


def test_a_slower_version_exits_with_3_and_a_faster_one_with_0(tmp_path):
    body = """
        def load(a, b):
            return tf.ensure_shape(tf.numpy_function(lambda a: time.sleep(WAIT) or a, [a], tf.float32), [16, 4]), b
        small().fit(rows.batch(16).map(load))
    """
    quick, slow = (
        helpers.script(tmp_path, body.replace("WAIT", wait), f"{wait}.py")
        for wait in ("0.02", "0.15")
    )
    result = run("compare", slow, "--against", quick, "--report", tmp_path / "report.md")
    assert (result.exit_code, "New 0.15.py is slower" in result.output) == (3, True), result.output
    assert "| old 0.02.py |" in (tmp_path / "report.md").read_text()
    assert run("compare", quick, "--against", slow).exit_code == 0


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


def test_ctrl_c_before_the_fit_exits_with_130(tmp_path):
    path = helpers.script(tmp_path, "open('running', 'w').close(); time.sleep(200)")
    command = [sys.executable, "-m", "workbench", "compare", path, "--allow-writes"]
    # Background jobs ignore it.
    as_in_a_terminal = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal
    ) as process:
        assert helpers.eventually((tmp_path / "running").exists, 120)
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=30)[1], process.returncode) == ("Stopped.\n", 130)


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
    done = run("tune", path, "--knobs", "eager", "--apply")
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
