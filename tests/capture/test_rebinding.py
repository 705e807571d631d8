"""A pipeline's function gives a worker what it gives the user, even if its values changed."""

import types

import keras
import numpy as np
import pytest
import tensorflow as tf

import workbench as wb
from workbench.capture import pickling
from workbench.capture.building import build, to_stage
from workbench.compat.traces import AsTraced

pytestmark = pytest.mark.quick
numbers = tf.data.Dataset.range(6, output_type=tf.float32)


def a_number(change):
    mean = np.float32(5)
    data = numbers.map(lambda a: a / (mean + 1))
    mean = change(mean, 9)
    return data


def a_large_tensor(change):
    offsets = tf.range(1000.0)
    data = numbers.map(lambda a: {"sum": (a + offsets[7],), "ragged": tf.ragged.range([a, 2])})
    offsets = change(offsets, offsets * 2)
    return data


def a_flag_and_a_branch(change):
    settings = types.SimpleNamespace(flip=True)

    @tf.function
    def flipped(a):
        tf.debugging.assert_non_negative(a)
        if settings.flip and a > 2:
            a = -a
        return a

    data = numbers.map(flipped)
    settings.flip = change(True, False)
    return data


def a_variable_and_a_table(change):
    def table_of(value):
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [value]), 0.0)

    scale, table = tf.Variable(2.0), table_of(10.0)
    kept.append((scale, table))
    data = numbers.map(lambda a: a * scale + table.lookup(tf.cast(a, tf.int32)))
    scale, table = change(scale, tf.Variable(3.0)), change(table, table_of(20.0))
    return data


def beside_python(change):
    mean = 5.0

    def load(a):
        doubled = tf.numpy_function(lambda value: value * 2, [a], tf.float32)
        return tf.py_function(lambda value: value + 1, [doubled], tf.float32) - mean

    data = numbers.map(load, num_parallel_calls=2)
    mean = change(mean, 9.0)
    return data


def other_stages(change):
    limit = 4
    data = numbers.filter(lambda a: a < limit).flat_map(
        lambda a: numbers.take(limit).map(lambda b: a + b * limit)
    )
    data = data.scan(0.0, lambda total, a: (total + a, total * limit))
    limit = change(limit, 2)
    return data


def a_layer(change):
    layer = keras.layers.Normalization(axis=None)
    layer.adapt(np.array([1.0, 3.0]))
    data = numbers.batch(2).map(layer)
    layer.adapt(change(np.array([1.0, 3.0]), np.array([5.0, 9.0])))
    return data


def a_name_that_is_gone(change):
    settings = {"mean": 5.0}
    data = numbers.map(lambda a: a - settings["mean"])
    settings = change(settings, None)
    return data


kept = []
CASES = [
    a_number,
    a_large_tensor,
    a_flag_and_a_branch,
    a_variable_and_a_table,
    beside_python,
    other_stages,
    a_layer,
    a_name_that_is_gone,
]


@pytest.mark.parametrize("case", CASES)
def test_a_copy_gives_the_users_elements(case):
    data = case(lambda _, new: new)
    copy = build(pickling.loads(pickling.Pickler(lambda _: True).dumps(to_stage(data)), []))
    assert (copy.element_spec, repr(list(copy))) == (data.element_spec, repr(list(data)))


@pytest.mark.parametrize("case", CASES)
def test_a_function_whose_values_are_unchanged_stays_open_to_the_knobs(case):
    assert not any(
        isinstance(stage.function, AsTraced) for stage in to_stage(case(lambda old, _: old)).walk()
    )


def test_the_second_trace_leaves_no_mark(capsys):
    traces = []

    def jitter(a):
        traces.append(1)
        print("traced")
        return a + np.random.rand()

    data = numbers.map(jitter)
    state = capsys.readouterr() and np.random.get_state()[1:3]
    assert to_stage(data).function is jitter
    assert (traces, capsys.readouterr().out, repr(np.random.get_state()[1:3])) == (
        [1],
        "",
        repr(state),
    )


def test_fit_and_a_burst_take_the_map_as_it_was_traced():
    mean = 5.0
    train = tf.data.Dataset.from_tensor_slices(
        (np.full((64, 1), 5, "float32"), np.zeros(64, "float32"))
    )
    train = train.map(lambda a, b: (a - mean, b)).batch(32)
    mean = 9.0
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    with wb.Workbench(model, train) as bench:
        assert bench.fit(wb.Config(batch_size=16, parallel_map=2), epochs=1).history["loss"] == [0]
        assert "has changed since the pipeline was built" in " ".join(bench.results[-1].notes)
