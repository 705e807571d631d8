"""A loop's source in, its step out."""

import ast

import numpy as np
import pytest

import workbench as wb
from tests.capture import loops
from tests.capture.taking import first_loop
from workbench.capture.loops.step import Groups

pytestmark = pytest.mark.quick

START = """
w, train = tf.Variable(0.0), rows.batch(64)
def step(a):
    with tf.GradientTape() as tape:
        loss = (w - tf.reduce_mean(a)) ** 2
    w.assign_sub(tape.gradient(loss, w) / 4)
    return loss
"""
PLAIN = "for a, b in train:\n    step(a)\n"


@pytest.fixture
def taken(tmp_path):
    return lambda body: first_loop(tmp_path, body)[1]


@pytest.mark.parametrize(
    ("code", "batch", "first_number", "epochs", "steps"),
    [
        (PLAIN, "(a, b)", 0, 1, None),
        ("for i, a in enumerate(rows.batch(2), 3): step(a[0])", "a", 3, 1, None),
        ("for e in range(7):\n  for a in train: step(a[0])", "a", 0, 7, None),
        ("while True:\n  for a in train: step(a[0])", "a", 0, None, None),
        ("it = iter(train)\nfor i in range(2, 5): step(next(it)[0])", "next(it)", 2, 1, 3),
        ("it = iter(train)\nwhile True:\n  step(next(it)[0])", "next(it)", 0, None, None),
        ("it = iter(train)\nfor a in it: step(a[0])", "a", 0, 1, None),
    ],
)
def test_a_loop_is_found(tmp_path, code, batch, first_number, epochs, steps):
    loop, taken = first_loop(tmp_path, START + code)
    assert ast.unparse(loop.batch) == batch
    assert loop.numbers.start == first_number
    assert taken.lines.data is not None
    assert (taken.arguments["epochs"], taken.arguments["steps_per_epoch"]) == (epochs, steps)


@pytest.mark.parametrize("code", ["list(train)", "for a in zip(train, train): step(a[0][0])"])
def test_other_readers_of_a_dataset_are_no_loop(tmp_path, code):
    assert first_loop(tmp_path, START + code) is None


@pytest.mark.parametrize(
    ("body", "cores"),
    [
        (loops.GAN, [("train_step", True, ("g_loss", "d_loss"))]),
        (loops.COMPILED, [("train_step", False, ("loss",))]),
        (loops.TWO_STEPS, [("fit_data", True, ("loss",)), ("shrink", False, ())]),
        (loops.PLAIN_VARIABLES, [("the loop", True, ("loss",))]),
    ],
    ids=["a GAN", "compiled", "two steps", "plain variables"],
)
def test_the_cores_are_what_updates_variables(taken, body, cores):
    found = taken(body).model.step.cores
    assert [(core.name, core.is_eager, core.results) for core in found] == cores


def test_statements_that_train_become_a_function(taken):
    loop = taken(loops.IN_THE_BODY)
    assert loop.lines.span == ((27, 12), (33, 12))
    assert loop.lines.parameters == ("a", "model", "b", "accuracy")
    assert loop.lines.results == ("loss_value",)
    assert loop.left_out == {"the code at train.py:37": "it may write, send or read other data"}
    assert loop.model.step.waits_at[1] == 34
    assert list(loop.model.step.reachable) == ["model"]


def test_the_rest_of_an_epoch_is_named(taken):
    assert list(taken(loops.GAN).left_out) == ["the rest of each epoch, from train.py:38"]


def test_the_step_trains_as_the_loop_does(taken):
    loop = taken(
        START + "seen = []\nfor epoch in range(3, 5):\n  total = 0\n"
        "  for i, (a, b) in enumerate(train, 1):\n"
        "    loss = step(a); total += 1\n"
        "    if i == 2: continue\n"
        "    seen.append((epoch, i, total))\n"
    )
    model, expected = loop.model, 0.0
    for epoch in range(2):
        model.begin_epoch(epoch)
        for batch in loop.arguments["x"].take(3):
            logs = model.train_step(batch)
            error = expected - np.mean(batch[0])
            expected -= error / 2
    assert model.step.uses["seen"] == [(3, 1, 1), (3, 3, 3), (4, 1, 1), (4, 3, 3)]
    assert model.weights[0].numpy() == pytest.approx(expected, rel=1e-4)
    assert float(logs["loss"]) == pytest.approx(error**2, rel=1e-3)


def test_what_a_burst_must_not_run_is_named(taken):
    loop = taken(START + PLAIN + "    np.save('a', a)\n    open('b')\n    if w > 1: break\n")
    assert loop.remarks == [
        "A burst leaves out train.py:24 and line 25, which may write, send or read other data.",
        "The loop can end early, at train.py:26. A burst goes on.",
    ]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (PLAIN, None),
        ("for a, b in train:\n  print(step(a))", None),
        ("it = iter(train)\nwhile True:\n  step(next(it)[0])", "does not read straight"),
        ("for a, b in train:\n  a = a * 2\n  step(a)", "does not begin with one step"),
        ("def run():\n  for a, b in train: step(a)\nfor e in range(2): run()", "called anew"),
        (PLAIN + "    np.save('a', 1)", "train.py:24 would run too late"),
        ("for i, (a, b) in enumerate(train): step(a * i)", "gets `i`, which the loop changes"),
        (PLAIN + "print(b)", "`b` is also read outside the step"),
        (PLAIN + "    print(w)", "reads `w` between two steps"),
    ],
)
def test_whether_several_steps_can_run_in_one_call(taken, code, reason):
    groups = taken(START + code).model.step.groups
    if reason is None:
        assert isinstance(groups, Groups)
    else:
        assert reason in groups


def test_what_the_loops_set_is_noted(taken):
    code = "for e in range(2):\n  for a, b in train: step(a)\n  o.lr = o.gain = table[key] = 1"
    step = taken(START + code).model.step
    assert step.rebound == {"e", "a", "b", ".gain", "table"}
    assert not step.has_python


def test_a_batch_that_is_read_amid_the_training_is_refused(taken):
    code = (
        "it = iter(train)\nwhile True:\n  with tf.GradientTape() as tape:\n"
        "    loss = w * next(it)[1]\n  w.assign_sub(tape.gradient(loss, w))"
    )
    with pytest.raises(wb.WorkloadError, match="reads its batch in the midst of its training"):
        taken(START + code)
