"""A step that is handed over as a function: its batches, its variables and its logs."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf

from workbench.capture.loops.batches import data_arguments, rows_in
from workbench.capture.loops.step import takes_parts
from workbench.capture.loops.step_model import from_function

pytestmark = pytest.mark.quick

X = np.ones((8, 2), "float32")
PAIRS = [(X, X)]
Scores = collections.namedtuple("Scores", "accuracy error")


def model_of(metric=None):
    weight = tf.Variable(0.0)
    return from_function(lambda a, b: [weight, metric][0], PAIRS)[0]


@pytest.mark.parametrize(
    ("result", "logs"),
    [
        (2.0, {"loss": 2}),
        (np.array([1.0, 3.0]), {"loss": 2}),
        ((2.0, 3.0, 7, X), {"loss": 2, "step[1]": 3}),
        (Scores(1.0, 2.0), {"accuracy": 1, "loss": 2}),
        ({"cost": 2.0, "rate": 3.0}, {"loss": 2, "rate": 3}),
        ({"g_loss": 2.0, "d_loss": 3.0}, {"g_loss": 2, "d_loss": 3}),
        ({"total_loss": 2.0, "kl_loss": 3.0}, {"loss": 2, "kl_loss": 3}),
        ({"accuracy": 1.0}, {"accuracy": 1}),
        (None, {}),
    ],
)
def test_the_one_loss_among_the_results_is_called_loss(result, logs):
    found = model_of().logs({0: result})
    assert [(name, float(value)) for name, value in found.items()] == list(logs.items())


def test_a_mean_of_the_loss_serves_if_none_is_returned():
    metric = keras.metrics.Mean(name="train_loss")
    metric.update_state(5.0)
    assert float(model_of(metric).logs({0: None})["loss"]) == 5


def test_the_layers_and_optimizers_of_a_step_are_found():
    inner = keras.layers.Dense(1)
    network = keras.Sequential([keras.Input((2,)), inner])
    module = tf.Module()
    module.layer = keras.layers.Dropout(0.5)
    module.count = tf.Variable(0)
    optimizer = keras.optimizers.SGD()
    model, _ = from_function(lambda a, b: (inner, network, module, optimizer), PAIRS)
    assert model.layers == [network, module.layer]
    assert model.optimizer_0 is optimizer
    assert [weight.name for weight in model.weights] == ["kernel", "bias"]
    assert len(model.variables) == 4  # with the counter, and the seed of the dropout


def test_a_batch_is_unpacked_only_for_a_step_that_has_a_parameter_for_each_part():
    weight = tf.Variable(0.0)
    steps = [lambda a, b: weight, lambda *parts: weight, lambda batch, rate=1: weight]
    data = tf.data.Dataset.from_tensors((X, X))
    assert [takes_parts(from_function(step, data)[0].step) for step in steps] == [True, True, False]


def test_plain_batches_become_a_dataset_and_come_back_as_they_were():
    arguments = data_arguments([{"x": X, "n": 3}, {"x": X[:2, :1], "n": 4}])
    assert arguments["steps_per_epoch"] == 2
    dataset = arguments["x"].as_dataset()
    assert dataset.element_spec["x"].shape == [None, None]
    batch = arguments["x"].as_given(next(iter(dataset)))
    assert (type(batch["x"]), type(batch["n"])) == (np.ndarray, int)


@pytest.mark.parametrize(("batch", "rows"), [(X, 8), ((X, 1), 8), ({"a": 1, "b": X}, 8), (3, 1)])
def test_the_rows_of_a_batch_are_counted(batch, rows):
    assert rows_in(batch) == rows
