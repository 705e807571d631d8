"""The lines for a cell can be pasted as they are, and keep its magics."""

import pickle

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from tests.worker.editing.texts import notebook_of
from workbench.protocol.patch import Patch

pytestmark = pytest.mark.quick


def set_batch_size(program):
    program.fit[0].set_argument(program.fit[1], "batch_size", 2, "64")


@pytest.mark.parametrize(
    ("cell", "snippet"),
    [
        ("%time m.fit(x)", "line 1 of cell 1:\n%time m.fit(x, batch_size=64)"),
        (
            "h = %time m.fit(x)  # slow",
            "line 1 of cell 1:\nh = %time m.fit(x, batch_size=64)  # slow",
        ),
        ("%%time\n\nm.fit(x);", "line 3 of cell 1:\nm.fit(x, batch_size=64);"),
        ("\n\nm.fit(x)", "line 3 of cell 1:\nm.fit(x, batch_size=64)"),
        ("!pip install a \\\n  b\nm.fit(x)", "line 3 of cell 1:\nm.fit(x, batch_size=64)"),
        ("for m in ms:\n  %time m.fit(x)", "line 2 of cell 1:\n  %time m.fit(x, batch_size=64)"),
        ("  a = 1\n  m.fit(x)", "line 2 of cell 1:\n  m.fit(x, batch_size=64)"),
        ("m.fit(x,\n  y)\nb", "lines 1 to 2 of cell 1:\nm.fit(x,\n  y, batch_size=64)"),
    ],
)
def test_a_changed_statement_is_given_as_typed(cell, snippet):
    set_batch_size(program := notebook_of(cell))
    assert program.text() == f"# In the place of {snippet}\n"


@pytest.mark.skipif(
    "!" in TransformerManager().transform_cell("names = !ls"),
    reason="IPython 7 itself cannot run such a line on Python 3.12 and later.",
)
def test_magics_within_a_new_block_stay_magics():
    program = notebook_of("m = Dense(1)\n!ls\nnames = !ls\n%time m.compile()\nm.fit(x)")
    source = program.fit[0]
    source.wrap(source.tree.body[0], source.tree.body[3], "with scope:")
    patch = program.text()
    assert patch.splitlines() == [
        "# In the place of lines 1 to 4 of cell 1:",
        "with scope:",
        "    m = Dense(1)",
        "    !ls",
        "    names = !ls",
        "    %time m.compile()",
    ]
    assert "    get_ipython().system('ls')\n" in patch.sources[source.file]


def test_new_lines_before_a_timed_one_are_not_timed():
    program = notebook_of("%time m.fit(x)")
    program.before_fit("m.prepare()")
    assert program.text() == "# Before line 1 of cell 1:\nm.prepare()\n"


def test_settings_and_values_go_into_cells_that_make_no_layer():
    cells = [
        "%env A=1\nN = 32",
        "import keras\n%matplotlib inline",
        "keras.ops.ones(1)",
        "",
        "m.fit(x, y, N)",
    ]
    set_batch_size(program := notebook_of(*cells))
    program.first_of_all(f"{program.module('tensorflow', program.top)}.threads()")
    assert program.text().split("\n", 1)[1] == (
        "# In the place of line 2 of cell 1:\nN = 64\n\n"
        "# Before line 2 of cell 2:\nimport tensorflow as tf\ntf.threads()\n"
    )


def test_sources_and_the_need_of_a_hand_survive_a_remark_and_pickling():
    set_batch_size(program := notebook_of("%time m.fit(x)"))
    program.by_hand("wave")
    patch = pickle.loads(pickle.dumps(program.text().with_remarks("First.")))
    assert patch.sources == {"<train.ipynb cell 1>": "m.fit(x, batch_size=64)\n"}
    assert patch.needs_a_hand
    assert not Patch(str.__str__(patch)).needs_a_hand


def test_a_patch_that_only_removes_a_line_changes_something_and_a_remark_does_not():
    program = notebook_of("d = d.cache()\nm.fit(d)")
    program.fit.source.remove(program.fit.source.tree.body[0])
    patch = program.text()
    assert patch == "# Remove line 1 of cell 1:\n"
    assert patch.changes_something
    assert not notebook_of("m.fit(d)").text().changes_something
