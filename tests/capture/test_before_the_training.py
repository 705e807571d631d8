"""What scripts and notebooks do on the way to their training."""

import nbformat
import pytest

import workbench as wb
from tests import helpers
from tests.capture import loops


def notebook(folder, *cells):
    """Each code cell follows a cell of text."""
    pairs = [
        (nbformat.v4.new_markdown_cell("Text"), nbformat.v4.new_code_cell(cell)) for cell in cells
    ]
    nbformat.write(
        nbformat.v4.new_notebook(cells=[cell for pair in pairs for cell in pair]),
        folder / "train.ipynb",
    )
    return folder / "train.ipynb"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (
            "sys.exit('no data folder')",
            r"At train.py:15: the code called sys.exit\('no data folder'\)",
        ),
        ("size = int(input('Batch size? '))", "At train.py:15: .* has no keyboard"),
        ("import getpass; getpass.getpass()", "has no keyboard"),
        ("import pickle; pickle.loads(b'')", "EOFError: Ran out of input. Fix this error"),
    ],
)
def test_a_script_that_ends_early_says_why(take, line, words):
    with pytest.raises(wb.WorkloadError, match=words):
        take(f"{line}\nsmall().fit(x, y)")


def test_a_script_that_takes_long_says_where_it_is(take, capsys):
    take("""
        sys.modules["workbench.worker.intake"]._FIRST_WORD_SECONDS = 0.2
        print("Waiting for the share")
        time.sleep(2)
        small().fit(x, y)
    """)
    said = capsys.readouterr().err
    assert 'train.py has not reached its training. It is at train.py:18, "time.sleep(2)".' in said
    assert 'It last printed "Waiting for the share".' in said


def test_a_notebook_may_await_and_import_from_the_future(tmp_path):
    cells = [
        f"{helpers.PRELUDE}from __future__ import annotations, division\nimport asyncio",
        "async def load(size: NotDefined):\n    return rows.batch(size)\ndata = await load(16)",
        (
            "await asyncio.sleep(0)\nfrom __future__ import print_function\nsmall().fit(data,"
            " epochs=2)"
        ),
    ]
    with wb.Workbench.from_script(notebook(tmp_path, *cells)) as bench:
        code = bench.code(wb.Config(prefetch=2))
    assert code.startswith("# Checked in short runs: both versions run to their end")
    assert "prefetch(2)" in code


def test_a_cell_is_named_by_its_place_among_all_cells_and_its_line_is_quoted(tmp_path):
    with pytest.raises(
        wb.WorkloadError, match='At cell 4, line 2, "ratio = 1 / 0": ZeroDivisionError'
    ):
        wb.Workbench.from_script(notebook(tmp_path, helpers.PRELUDE, "a = 1\nratio = 1 / 0"))
    broken = (
        "bad = layers.Lambda(lambda a: a.numpy(), output_shape=(4,))\nsmall(keras.Input((4,)),"
        " bad).fit(x, y)"
    )
    with wb.Workbench.from_script(notebook(tmp_path, helpers.PRELUDE, broken)) as bench:
        (finding,) = bench.debug().findings
        (saved,) = wb.load(bench.save(tmp_path / "runs.json")).results[0].findings
    assert (finding.file, finding.line) == ("cell 4", 1)
    assert finding.place == saved.place == f'cell 4, line 1, "{broken.splitlines()[0]}"'


def test_the_names_of_a_loops_variables_decide_nothing(take):
    def patch(name):
        body = f"""
metric = keras.metrics.MeanAbsoluteError()
for a, b in train:
    with tf.GradientTape() as tape:
        {name} = model(a, training=True)
        loss = loss_fn(b, {name})
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    metric.update_state(b, {name})
    model.save_weights("each.weights.h5")
"""
        workload = take(loops.WITH_A_STEP + body)._live.workload
        return workload.origins.loop.span, workload.remarks, workload.left_behind

    assert patch("predictions") == patch("saved") == patch("input") == patch("out")
