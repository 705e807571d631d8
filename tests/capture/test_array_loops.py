"""Tape loops over arrays, lists and generators: what is taken of them, and their graphs."""

import contextlib
import copy

import numpy as np
import pytest

import workbench as wb
from tests import helpers
from tests.capture.array_loops import END, LEFT, START, TAKEN, tape
from tests.questions.code.plain_python import in_new_process, values_after
from tests.questions.code.writing import applied, assert_is_complete, written
from workbench.capture.interception import Interception
from workbench.capture.loops.batches import rows_in


class _Ended(BaseException):
    pass


def caught(folder, loop):
    """Run the script in this process, and return the training at which it was stopped."""
    path = helpers.script(folder, START + loop)

    def end(find):
        interception.close()
        raise _Ended(find())

    with pytest.raises(_Ended) as ended, Interception(0, None, end) as interception:
        exec(compile(path.read_text(), str(path), "exec"), {"__name__": "__main__"})
    return ended.value.args[0]


@pytest.mark.parametrize("name", TAKEN)
def test_the_batches_are_those_of_the_loop(tmp_path, name):
    loop, (epochs, steps, rows) = TAKEN[name]
    training = caught(tmp_path, loop)
    batches = list(training.kwargs["x"])
    assert (training.kwargs["epochs"], len(batches), rows_in(batches[0])) == (epochs, steps, rows)
    assert training.kwargs["steps_per_epoch"] in {None, steps}
    assert len(list(training.kwargs["x"])) == steps
    before = copy.deepcopy(training.model.layers[0].get_weights())
    training.model.train_step(batches[0])
    assert not np.array_equal(training.model.layers[0].get_weights()[0], before[0])


def test_a_reader_with_a_cursor_never_runs_past_its_data(tmp_path):
    reader = (
        "class Reader:\n  at = 0\n  def read(self):\n    self.at += 32\n"
        "    return x[self.at - 32 : self.at], t[self.at - 32 : self.at]\n"
        "reader = Reader()\nfor n in range(8):\n  a, b = reader.read()\n  step(a, b)"
    )
    arguments = caught(tmp_path, reader).kwargs
    assert arguments["steps_per_epoch"] == 8
    assert list(map(rows_in, [*arguments["x"], *arguments["x"]])) == [32] * 14


@pytest.mark.parametrize("name", LEFT)
def test_a_loop_that_a_burst_would_misrepresent_gives_no_step(tmp_path, name):
    loop, reason = LEFT[name]
    with pytest.raises(wb.WorkloadError, match=reason):
        caught(tmp_path, loop)


COUNT_TRACES = "\nlearnt.append(np.array(train_step.experimental_get_tracing_count()))\n"
GRAPHS = {
    "slices": "loss = train_step(x[i:i + 48], t[i:i + 48])",
    "drawn rows of float64": "tf.cast(x[picked] + np.random.normal(size=(24, 4)), tf.float32)",
    "a shuffle in a function": "train_step(a, b)",
    "prints within": "32])\n    print('batch %d: loss %f' % (i, loss.numpy()))\n    if i % 64",
    "while": "@tf.function\ndef step",
    "all rows": "train_step()",
}


@pytest.mark.parametrize(
    "name", helpers.long_except(list(GRAPHS), "drawn rows of float64", "prints within")
)
def test_the_graph_gets_arrays_and_learns_the_same(take, tmp_path, name):
    with contextlib.chdir(tmp_path):
        bench = take(START + TAKEN[name][0] + END)
        patch = written(bench, eager=False)
        assert_is_complete(patch)
        path = applied(patch)
        text = path.read_text()
        assert GRAPHS[name] in text, text
        assert text.count("print(") == TAKEN[name][0].count("print(")
        if "train_step" in text:
            path.write_text(text + COUNT_TRACES)
        old = in_new_process(values_after, tmp_path / "train.py", "learnt")
        new = in_new_process(values_after, path, "learnt")
    for before, after in zip(old, new, strict=False):
        np.testing.assert_allclose(after, before, rtol=1e-3, atol=1e-4)
    assert all(traces <= 2 for traces in new[len(old) :])  # a short last batch takes one


def test_a_loop_over_slices_is_timed_and_its_patch_is_checked(take):
    unbuilt = START.replace("keras.Input((4,)), ", "")  # so the graph makes its variables
    bench = take(unbuilt + TAKEN["slices"][0])
    trial = helpers.good_burst(bench, eager=False)
    assert (trial.ignored, trial.effective.eager, trial.effective.batch_size) == ({}, False, 48)
    assert "both versions run to their end, and agree" in bench.code(wb.Config(eager=False))


DECLINED = {
    "an index": (
        "def by_index(i):\n"
        + tape("x[i : i + 8]", "t[i : i + 8]", 1)
        + "for i in range(9): by_index(i)",
        "cannot be traced",
    ),
    "a print of the weights": (
        "for n in range(9):\n"
        + tape("x", "t", 1).replace("    opt", "    print(net.weights)\n    opt"),
        "calls `print`",
    ),
    "a rare draw": (
        "for n in range(9):\n" + tape("x", "(t + np.random.rand() if len(x) else t)", 1),
        "draws from `np.random`",
    ),
    "a shuffle in place": (
        "for e in range(9):\n    np.random.shuffle(x)\n" + tape("x[:8]", "t[:8]", 1),
        "which the loop changes",
    ),
    "lists": (
        "for i in range(9): step(x[i : i + 2], t[i : i + 2].tolist())",
        "Python numbers in a list",
    ),
}


@pytest.mark.parametrize("name", helpers.long_except(list(DECLINED), "a rare draw"))
def test_a_graph_that_would_retrace_or_freeze_is_declined(take, name):
    loop, reason = DECLINED[name]
    assert reason in helpers.good_burst(take(START + loop), eager=False).ignored["eager"]
