"""The text of a loop whose step becomes a graph."""

import pytest
import tensorflow as tf

from tests import helpers
from tests.capture.taking import first_loop
from tests.worker.editing.texts import block
from workbench.capture.loops.step_model import from_function
from workbench.capture.origins import Origins
from workbench.worker.editing.loop_edits import LoopProgram

pytestmark = pytest.mark.quick

START = "w, train = tf.Variable(0.0), rows.batch(64)\n"
STEP = """def step(a, n=0):
    with tf.GradientTape() as tape:
        loss = w * a
    w.assign_sub(tape.gradient(loss, w))
"""
LOOP = "for i, (a, b) in enumerate(train):\n    step(a, n=i)\n"


@pytest.fixture
def graphs(tmp_path):
    def edited(text, numbers=(), xla=None, group=None):
        loop, taken = first_loop(tmp_path, START + text)
        file = loop.site.file
        sources = {file: helpers.PRELUDE + START + text}
        origins = Origins(sources, script=file, fit=loop.site, loop=taken.lines)
        program = LoopProgram(origins, taken.model.step, 1)
        program.make_graphs(numbers, xla, shapes_vary=False)
        if group:
            program.make_groups(group, "in_groups")
        return program.text().sources[file].removeprefix(helpers.PRELUDE + START)

    return edited


def test_a_step_gets_a_decorator_and_its_number_becomes_a_tensor(graphs):
    new = graphs(STEP + LOOP, numbers=[(0, "n")])
    assert new == "@tf.function\n" + STEP + LOOP.replace("n=i", "n=tf.constant(i)")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", "@tf.function(jit_compile=True)\n"),
        ("@tf.function\n", "@tf.function(jit_compile=True)\n"),
        ("@tf.function(autograph=True)\n", "@tf.function(autograph=True, jit_compile=True)\n"),
    ],
)
def test_xla_goes_into_the_decorator(graphs, old, new):
    assert graphs(old + STEP + LOOP, xla=True) == new + STEP + LOOP


def test_a_step_with_another_decorator_is_wrapped_before_the_loop(graphs):
    step = "@(lambda function: function)\n" + STEP
    loop = LOOP.replace("step(", "step_as_graph(")
    assert graphs(step + LOOP) == f"{step}step_as_graph = tf.function(step)\n{loop}"


def test_steps_in_groups(graphs):
    new = graphs(STEP + "for a, b in train:\n    step(a)\n", group=4)
    assert new.removeprefix("@tf.function\n" + STEP) == block("""
        def one_step(batch):
            a, b = batch
            return step(a)

        train_in_groups = in_groups(one_step, 4)
        for returned in train_in_groups(train):
            pass
    """)


def test_statements_move_into_a_function(graphs):
    old = block("""
        for a in train:
            with tf.GradientTape() as tape:
                loss = w * a[0]
            w.assign_sub(tape.gradient(loss, w))
            print(loss)
    """)
    function = block("""
        @tf.function
        def train_step(a):
            with tf.GradientTape() as tape:
                loss = w * a[0]
            w.assign_sub(tape.gradient(loss, w))
            return loss
    """)
    loop = "for a in train:\n    loss = train_step(a)\n    print(loss)\n"
    assert graphs(old) == f"\n{function}\n\n{loop}"
    grouped = "for returned in train_in_groups(train):\n    loss = returned\n    print(loss)\n"
    assert graphs(old, group=2).endswith(grouped)


def test_a_step_without_a_source_gets_a_loop_to_paste():
    weight = tf.Variable(0.0)
    model, _ = from_function(lambda a, b: weight, [(1, 2)])
    program = LoopProgram(Origins(), model.step, 3)
    program.make_graphs((), None, shapes_vary=True)
    assert program.text() == block("""
        # Your call was not found in any source. Put your own name for `data`.
        # In the place of your loop:
        import tensorflow as tf
        step_as_graph = tf.function(step, reduce_retracing=True)
        for epoch in range(3):
            for batch in data:
                result = step_as_graph(*batch)
    """)
