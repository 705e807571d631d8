"""Every example in the README and the manual, as it is written there, on a small model."""

import re
import shlex
import subprocess

import pytest
from click.testing import CliRunner

import workbench as wb
from tests import helpers, short_bursts
from workbench.cli import main

TRAINING = """
def build_model():
    hidden, top = layers.Dense(8, name="dense"), layers.Dense(1, "sigmoid", name="top")
    model = keras.Sequential([keras.Input((4,)), hidden, top])
    model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])
    return model

def build_data():
    return tf.data.Dataset.from_tensor_slices((x, y)).map(lambda a, b: (a * 2, b)).batch(16)

model, val = build_model(), build_data()
train = build_data()
"""


def pages_with(language):
    pages = [page for page in helpers.PAGES if helpers.examples(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    short_bursts.shorten(monkeypatch.setattr)
    for name in ("train.py", "old.py", "new.py"):
        helpers.script(tmp_path, TRAINING + "model.fit(train, validation_data=val)\n", name)
    for name in ("laptop.json", "server.json"):
        wb.load(helpers.ROOT / "tests" / "results" / "version-1.json").save(name)
    return tmp_path


def test_no_example_is_in_a_language_that_is_not_run():
    fences = [fence for page in helpers.PAGES for fence in re.findall(r"^```(\w+)", page.read_text(), re.MULTILINE)]
    assert set(fences) == {"python", "sh", "json"}


@pytest.mark.timeout(900)
@pages_with("python")
def test_python(page, folder):
    opening = (
        f"{helpers.PRELUDE}{TRAINING}import workbench as wb\nbench = wb.Workbench(model, train, validation_data=val)\n"
    )
    (program := folder / "page.py").write_text(opening + "".join(helpers.examples(page, "python")))
    names = {"__name__": "page"}
    exec(compile(program.read_text(), str(program), "exec"), names)
    with names["bench"] as bench:
        assert helpers.problems(bench.results) == []
    written = re.findall(r'\.(?:save|report)\("([^"]+)"', program.read_text())
    assert [name for name in written if not list(folder.glob(f"{name}*"))] == []


@pytest.mark.timeout(900)
@pages_with("sh")
def test_commands(page, folder):
    blocks = [block for block in helpers.examples(page, "sh") if "TF_CONFIG" not in block]  # see test_clusters.py
    for line in "".join(blocks).splitlines():
        command, _, piped = line.partition(" | ")
        program, *words = shlex.split(command, comments=True)
        if program == "make":
            subprocess.run(["make", "--dry-run", *words], cwd=helpers.ROOT, check=True, capture_output=True)
            continue
        assert program == "workbench", line
        if words[0] == "lab":  # it replaces its process; tests/panel starts it
            main.commands["lab"].make_context("lab", words[1:])
            continue
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        # A verdict can fall either way, and has an exit status of its own.
        verdicts = {3} if "--against" in words else {1} if "learns worse" in result.output else set()
        assert result.exit_code in {0, *verdicts}, f"{line}\n{result.output}"
        if piped:
            subprocess.run(shlex.split(piped), input=result.stdout, text=True, check=True, capture_output=True)


@pages_with("json")
def test_json(page, folder):
    for block in helpers.examples(page, "json"):
        (folder / "runs.json").write_text(block)
        assert wb.load("runs.json") == wb.Results([])
