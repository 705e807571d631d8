"""The strategies and `fit` on the kinds of model and data that people bring."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf

import workbench as wb
from tests import helpers
from tests.worker.strategies import models
from tests.worker.strategies.models import X, Y, assert_same_weights


class Shuffling(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.batch_size, self.order = 12, np.arange(61)

    def __len__(self):
        return math.ceil(61 / self.batch_size)

    def __getitem__(self, index):
        rows = self.order[index * self.batch_size : (index + 1) * self.batch_size]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def batches():
    for start in range(0, 60, 12):
        yield X[start : start + 12], Y[start : start + 12]


def of_varying_length():
    rows = tf.data.Dataset.range(61).map(
        lambda n: (tf.range(1 + n % 5) + n % 3, tf.cast(n % 2, tf.float32))
    )
    return rows.padded_batch(12)


def embedding():
    start = keras.initializers.RandomUniform(seed=1)
    parts = [keras.layers.Embedding(9, 6, start), keras.layers.GlobalMaxPooling1D(), models.model()]
    model = keras.Sequential([keras.Input((None,), dtype="int64"), *parts])
    model.compile("sgd", "binary_crossentropy")
    return model


@pytest.mark.parametrize(
    ("model", "data", "options"),
    helpers.long_except(
        [
            (models.model, Shuffling, {"class_weight": {0: 1.0, 1: 3.0}}),
            (models.model, batches, {}),
            (embedding, of_varying_length, {}),
        ],
        2,
    ),
    ids=["PyDataset", "generator", "padded"],
)
def test_two_workers_that_resume_give_the_weights_of_one_device(model, data, options, tmp_path):
    keras.utils.set_random_seed(4)
    one, several, config = model(), model(), wb.Config(strategy="multi_worker")
    with wb.Workbench(one, data(), **options) as bench:
        bench.fit(epochs=3)
    for epochs, trained in ((2, model()), (3, several)):
        with wb.Workbench(trained, data(), **options) as bench:
            bench.fit(config, epochs, tmp_path)
    tf.random.set_seed(None)
    assert_same_weights(several.get_weights(), one.get_weights())


class InOrder(Shuffling):
    def on_epoch_end(self):
        pass


@pytest.mark.parametrize(
    ("data", "options", "strategy"),
    helpers.long_except(
        [
            (lambda: (X, Y), {"batch_size": 12}, "single"),
            (lambda: (X, Y), {"batch_size": 12}, "multi_worker"),
            (lambda: (X, Y), {"batch_size": 12, "shuffle": False}, "single"),
            (lambda: (InOrder(),), {}, "single"),
        ],
        0,
    ),
    ids=["arrays", "arrays on two workers", "arrays in order", "PyDataset"],
)
def test_fit_shuffles_as_keras_does(data, options, strategy):
    if helpers.OLDER_KERAS and options.get("shuffle", True):
        pytest.skip(
            "Older Keras shuffles by global generators, so that not even two fits of its own agree."
        )
    theirs, ours = models.model(), models.model()
    theirs.fit(*data(), epochs=3, verbose=0, **options)
    with wb.Workbench(ours, *data(), **options) as bench:
        bench.fit(wb.Config(strategy=strategy), epochs=3)
    assert_same_weights(ours.get_weights(), theirs.get_weights())


@pytest.mark.parametrize("strategy", ["coded", "parameter_server"])
@pytest.mark.long
def test_strings_and_lookups(strategy):
    with wb.example("table") as bench:
        history = bench.fit(
            wb.Config(strategy=strategy, batch_size=512, learning_rate=0.01), epochs=1
        )
    assert history.history["val_accuracy"][0] > 0.8


@pytest.mark.filterwarnings("ignore:train_step makes 2 updates")
@pytest.mark.parametrize("strategy", ["multi_worker", "parameter_server"])
@pytest.mark.long
def test_two_optimizers(strategy):
    with helpers.case("two_optimizers") as bench:
        before = bench.model.get_weights()
        bench.fit(wb.Config(strategy=strategy, batch_size=512), epochs=1)
        assert all(
            np.any(old != new) for old, new in zip(before, bench.model.get_weights(), strict=True)
        )
