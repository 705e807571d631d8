"""`tune --apply` on notebooks and modules. Most tests make their patch without any measuring."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import click
import nbformat
import pytest
from click.testing import CliRunner
from IPython.core.inputtransformer2 import TransformerManager

from tests import helpers
from workbench.capture.origins import Origins, source_text
from workbench.cli import applying, main
from workbench.compat.notebook import as_python, code_cells
from workbench.errors import BadValueError
from workbench.protocol.patching import patch_between

CELLS = ["!pip list\n%matplotlib inline", "%%time\n# a < é/😀\nm.fit(x, 32)\nprint('\\n')", "N = 1"]
FIT = {"m.fit(x, 32)": "m.prepare()\nm.fit(x, 64)"}


def notebook_json(cells, as_list=True):
    """The cells follow one of text. An output and the metadata repeat each source."""
    entries = [{"cell_type": "markdown", "id": "text", "metadata": {}, "source": ["m.fit(x, 32)"]}]
    for number, cell in enumerate(cells):
        entries.append(
            {
                "metadata": {"source": CELLS, "size": 1e-07},
                "source": cell.splitlines(keepends=True) if as_list else cell,
                "outputs": [{"output_type": "stream", "name": "stdout", "text": CELLS}],
                "id": f"cell-{number}",
                "execution_count": number,
                "cell_type": "code",
            }
        )
    return {"nbformat": 4, "nbformat_minor": 5, "metadata": {"cells": []}, "cells": entries}


def as_jupyter(cells):
    return json.dumps(notebook_json(cells), indent=1, sort_keys=True, ensure_ascii=False) + "\n"


SAVERS = {
    "jupyter": as_jupyter,
    "colab": lambda cells: json.dumps(notebook_json(cells), indent=2, ensure_ascii=False),
    "kaggle": lambda cells: json.dumps(notebook_json(cells, False), separators=(",", ":")),
    "windows": lambda cells: "\ufeff" + as_jupyter(cells).replace("\n", "\r\n"),
    "tabs": lambda cells: json.dumps(notebook_json(cells), indent="\t"),
    "one_line": lambda cells: json.dumps(notebook_json(cells)),
    "escapes": lambda cells: as_jupyter(cells).replace("<", "\\u003c").replace("/", "\\/"),
}


def save(folder, cells=CELLS, saver=as_jupyter):
    path = folder / "my job.ipynb"
    path.write_bytes(saver(cells).encode())
    return path


def tuning_of(script, replacements, modules=()):
    """A confirmed winner whose patch makes these replacements in the Python that runs."""
    typed = code_cells(script) if script.suffix == ".ipynb" else {}
    old = {name: as_python(cell) for name, cell in typed.items()}
    old |= {str(file): source_text(str(file)) for file in ([] if typed else [script])}
    origins = Origins(dict(old), typed=typed, script=str(script))
    old |= {str(file): source_text(str(file)) for file in modules}
    new = dict(old)
    for before, after in replacements.items():
        new = {file: text.replace(before, after) for file, text in new.items()}
    patch = pickle.loads(pickle.dumps(patch_between(origins, old, new)))
    return SimpleNamespace(status="ok", code=patch, is_confirmed=True)


def apply(script, replacements, modules=()):
    applying.apply(tuning_of(script, replacements, modules), applying.check_patchable(script))


@pytest.mark.quick
@pytest.mark.parametrize("saver", SAVERS.values(), ids=SAVERS)
def test_only_the_source_of_the_changed_cell_differs(tmp_path, saver):
    path = save(tmp_path, saver=saver)
    apply(path, FIT)
    changed = CELLS[1].replace("m.fit(x, 32)", FIT["m.fit(x, 32)"])
    assert helpers.files_in(tmp_path) == {
        "my job.ipynb": saver([CELLS[0], changed, CELLS[2]]).encode(),
        "my job.orig.ipynb": saver(CELLS).encode(),
    }


@pytest.mark.quick
@pytest.mark.parametrize(
    ("cell", "replacements", "expected"),
    [
        ("%time m.fit(x, 32)", FIT, "m.prepare()\n%time m.fit(x, 64)"),
        ("h = %time m.fit(x)  # a\n", {"(x)": "(x, 1)"}, "h = %time m.fit(x, 1)  # a\n"),
        ("%time m.fit(x)", {"(x)": "(\n    x,\n    1,\n)"}, "%time m.fit(x, 1)"),
        ("%time m.fit(x, \\\n  32)", {"32": "64"}, "%time m.fit(x, \\\n  64)"),
        ("%time m.fit(x); a = 1", {"(x)": "(y)"}, "%time m.fit(y); a = 1"),
        (
            "%time m.fit(load(a, b))",
            {"m.fit(load(a, b))": "print(load(a, b))\nm.fit(d)"},
            "print(load(a, b))\n%time m.fit(d)",
        ),
        ("\n\n%%time\n\nm.fit(x);\n\n", {"(x)": "(y)"}, "\n\n%%time\n\nm.fit(y);\n\n"),
        ("%%workbench\nm.fit(x, 32)", FIT, "%%workbench\nm.prepare()\nm.fit(x, 64)"),
        ("%%capture\nm.fit(x)", {"(x)\n": "(x)\ndone()\n"}, "%%capture\nm.fit(x)\ndone()"),
        ("!ls \\\n -l\r\nm.fit(x)", {"(x)": "(y)"}, "!ls \\\n -l\r\nm.fit(y)"),
        ("a\r\nm.fit(x, 32)\r\nb", FIT, "a\r\nm.prepare()\r\nm.fit(x, 64)\r\nb"),
        ("  a\n  m.fit(x, 32)", FIT, "  a\n  m.prepare()\n  m.fit(x, 64)"),
        (
            "%time a()\nb\nc\nd",
            {"a()\nb\nc\nd": "e()\nb\nc\nd\na()"},
            "e()\nb\nc\nd\n%time a()",
        ),
        ("a\nd.cache()", {"d.cache()\n": ""}, "a"),
        (
            "a\n!ls\n%time m.go()",
            {"a\n": "with s:\n  a\n", "get_": "  get_", "m.go": "  m.go"},
            "with s:\n  a\n  !ls\n  %time m.go()",
        ),
    ],
)
def test_magics_and_blank_lines_stay_as_typed(tmp_path, cell, replacements, expected):
    path = save(tmp_path, [cell])
    apply(path, replacements)
    assert list(code_cells(path).values()) == [expected]
    compile(TransformerManager().transform_cell(expected), "cell", "exec")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("cell", "replacements"),
    [
        ("%%time\nm.fit(x)", {"# %%time": "import os\n# %%time"}),
        ("%%bash\nls\npwd", {"get_ipython": "import os\nget_ipython"}),
        ("%time a = step()", {"a = step()": "def f():\n  a = step()\n  return a"}),
    ],
)
def test_a_cell_that_would_not_run_what_was_checked_is_refused(tmp_path, cell, replacements):
    path = save(tmp_path, [cell])
    before = helpers.files_in(tmp_path)
    with pytest.raises(click.ClickException, match="cell 2, with its magics, would not run"):
        apply(path, replacements)
    assert helpers.files_in(tmp_path) == before


@pytest.mark.quick
def test_a_cell_that_only_a_dry_run_saw_is_printed_as_typed(tmp_path):
    origins = Origins(script=str(save(tmp_path, ["\n%time m.predict(x)"])))
    cell = "<my job.ipynb cell 2>"
    patch = patch_between(origins, {cell: "m.predict(x)\n"}, {cell: "m.predict(x, 64)\n"})
    assert patch == "# In the place of line 2 of cell 2:\n%time m.predict(x, 64)\n"


@pytest.fixture(params=["notebook", "script"])
def project(request, tmp_path):
    """What to tune, and a module that it imports through a package."""
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "__init__.py").write_text("from . import sizes\n")
    module = tmp_path / "parts" / "sizes.py"
    module.write_bytes(b"# coding: latin-1\r\nN = 32  # \xe9\r\n")
    text = "m.fit(x, 32)\nimport parts\n"
    if request.param == "notebook":
        return save(tmp_path, [text]), module
    (tmp_path / "train.py").write_text(text)
    return tmp_path / "train.py", module


@pytest.mark.quick
def test_modules_change_too_and_no_original_is_overwritten(project):
    script, module = project
    first = script.read_bytes()
    apply(script, {"32": "64"}, [module])
    apply(script, {"64": "96"}, [module])
    assert module.read_bytes() == b"# coding: latin-1\r\nN = 96  # \xe9\r\n"
    assert b"N = 32" in Path(f"{module}.orig").read_bytes()
    assert b"N = 64" in Path(f"{module}.orig-2").read_bytes()
    assert b"m.fit(x, 96)" in script.read_bytes()
    kept = [file.read_bytes() for file in script.parent.glob("*.orig*")]
    assert len(kept) == 2
    assert first in kept


@pytest.mark.quick
@pytest.mark.parametrize("edited", [0, 1])
def test_a_file_that_was_edited_meanwhile_stops_all_changes(project, edited):
    script, module = project
    notebook = applying.check_patchable(script)
    tuning = tuning_of(script, {"32": "64"}, [module])
    project[edited].write_bytes(project[edited].read_bytes() + b"\n")
    before = helpers.files_in(script.parent)
    with pytest.raises(click.ClickException, match=f"{project[edited].name} was edited meanwhile"):
        applying.apply(tuning, notebook)
    assert helpers.files_in(script.parent) == before


@pytest.mark.quick
@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_to_write_one_file_restores_the_others(project, failing, monkeypatch):
    script, module = project
    before = helpers.files_in(script.parent)
    real = Path.replace

    def replace(draft, target):
        if target == project[failing].resolve():
            raise OSError("The disk is full.")
        return real(draft, target)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(click.ClickException, match="The disk is full"):
        apply(script, {"32": "64"}, [module])
    assert helpers.files_in(script.parent) == before


@pytest.mark.quick
def test_what_is_read_only_is_refused_before_it_runs(project):
    script, module = project
    for path in (script, script.parent, module, module.parent):
        mode = path.stat().st_mode
        path.chmod(0o555)
        with pytest.raises(BadValueError, match=f"{path} is read-only. Make it writable"):
            applying.check_patchable(script)
        path.chmod(mode)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"nbformat": 3, "worksheets": []}', "has nbformat 3. Open it in Jupyter"),
        ('{"nbformat": 4, "cells": [{"cell_type": "code"}]}', "not a notebook that can be read"),
        ('{"nbformat": 4, "cells": null}', "not a notebook that can be read"),
        ('{"nbformat": 4, "cells": [', "not a notebook that can be read"),
        ("[]", "not a notebook that can be read"),
    ],
)
def test_a_notebook_that_cannot_be_written_back_is_refused(tmp_path, content, message):
    (tmp_path / "old.ipynb").write_text(content)
    with pytest.raises(BadValueError, match=message):
        applying.check_patchable(tmp_path / "old.ipynb")


@pytest.mark.quick
@pytest.mark.parametrize("is_on_disk", [False, True])
def test_a_module_that_a_cell_writes_is_changed_in_that_cell(tmp_path, is_on_disk):
    path = save(tmp_path, ["%%writefile sizes.py\nN = 32", "import sizes"])
    module = tmp_path / "sizes.py"
    module.write_text("N = 32\n")
    tuning = tuning_of(path, {"N = 32\n": "N = 64\n"}, [module])
    if not is_on_disk:
        module.unlink()
    applying.apply(tuning, applying.check_patchable(path))
    assert list(code_cells(path).values()) == ["%%writefile sizes.py\nN = 64", "import sizes"]
    assert helpers.files_in(tmp_path).get("sizes.py") == (b"N = 64\n" if is_on_disk else None)


@pytest.mark.quick
def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "real").mkdir()
    real = save(tmp_path / "real")
    (link := tmp_path / "link.ipynb").symlink_to(real)
    apply(link, FIT)
    assert link.is_symlink()
    assert b"m.fit(x, 64)" in real.read_bytes()


@pytest.mark.quick
def test_a_patch_with_a_stand_in_is_not_written(project):
    script, module = project
    tuning = tuning_of(script, {"32": "64"}, [module])
    tuning.code.has_stand_in = True
    with pytest.raises(click.ClickException, match="must be made by hand"):
        applying.apply(tuning, applying.check_patchable(script))


@pytest.mark.quick
def test_the_command_refuses_before_the_script_runs(tmp_path):
    path = save(tmp_path, ["raise RuntimeError('It ran.')"])
    path.chmod(0o444)
    done = CliRunner().invoke(main, ["tune", str(path), "--apply"], catch_exceptions=False)
    assert (done.exit_code, "is read-only" in done.output) == (2, True), done.output


@pytest.mark.long
@pytest.mark.parametrize(
    ("eager", "original"), [("True", "my job.orig.ipynb"), ("settings.EAGER", "settings.py.orig")]
)
def test_tune_changes_a_notebook_or_its_module_and_it_runs(tmp_path, eager, original):
    (tmp_path / "settings.py").write_text("EAGER = True\n")
    cells = [
        f"%matplotlib inline\n{helpers.PRELUDE}import settings",
        f"%%time\nmodel = small()\nmodel.compile('sgd', 'mse', run_eagerly={eager})",
        "%time model.fit(x, y, batch_size=8, epochs=100, verbose=0)",
        "print('eager:', model.run_eagerly)",
    ]
    path = save(tmp_path, cells)
    words = ["tune", str(path), "--budget", "90s", "--knobs", "eager", "--apply"]
    done = CliRunner().invoke(main, words, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    assert [file.name for file in tmp_path.glob("*.orig*")] == [original]
    nbformat.validate(nbformat.read(path, 4))
    command = [sys.executable, "-m", "IPython", "--HistoryManager.enabled=False", path]
    environment = os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")}
    ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "eager: False" in ran.stdout, ran.stderr
