"""Each synchronous strategy against Keras's own fit on one device."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import workbench as wb
from tests import helpers
from tests.worker.strategies import models
from tests.worker.strategies.models import BATCH, X, Y, assert_same_weights


def trained(model, *data, epochs=2, fit=None, **knobs):
    with wb.Workbench(model, *data, **fit or {}) as bench:
        history = bench.fit(wb.Config(**knobs), epochs)
        return history, bench.results[-1]


@functools.cache
def by_keras(accumulate):
    """Return a model that Keras's own fit has trained, and its history."""
    model = models.model()
    model.optimizer.gradient_accumulation_steps = accumulate
    history = model.fit(models.in_order(), validation_data=(X, Y), epochs=2, verbose=0)
    return model, history.history


@pytest.mark.parametrize(
    "knobs",
    helpers.long_except(
        [
            {},
            {"strategy": "mirrored", "steps_per_execution": 4, "accumulate": 2},
            {"strategy": "multi_worker", "replicas": 3, "steps_per_execution": 4, "accumulate": 2},
            {"strategy": "coded", "redundancy": 2, "steps_per_execution": 4, "coding": "xor"},
            {"pins": {"hidden": "CPU:1"}},
        ],
        0,
        1,
        2,
        3,
    ),
    ids=str,
)
def test_weights_optimizer_and_history_are_those_of_one_device(knobs):
    plain, expected = by_keras(knobs.get("accumulate"))
    ours = models.model()
    history, training = trained(ours, models.in_order(), fit={"validation_data": (X, Y)}, **knobs)

    assert training.ignored == {}
    assert_same_weights(ours.get_weights(), plain.get_weights())
    assert_same_weights(ours.optimizer.momentums, plain.optimizer.momentums)
    assert (
        int(ours.optimizer.iterations)
        == int(plain.optimizer.iterations)
        == 12 // knobs.get("accumulate", 1)
    )
    assert isinstance(history, keras.callbacks.History)
    assert history.history.keys() == expected.keys()
    for name in expected:
        assert history.history[name] == pytest.approx(expected[name], abs=1e-4), name


class OwnMean(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(x, training=True)[:, 0] - y) ** 2)
        self.optimizer.apply_gradients(
            zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights, strict=True)
        )
        return {"own": loss}

    def compile(self, optimizer, *_, **__):
        super().compile(optimizer)


@pytest.mark.parametrize("strategy", helpers.long_except(["mirrored", "multi_worker"], "mirrored"))
def test_a_custom_step_on_arrays_with_unequal_shards(strategy):
    ours, plain = models.model(kind=OwnMean), models.model(kind=OwnMean)
    plain.fit(X, Y, batch_size=9, shuffle=False, verbose=0)
    history, _ = trained(
        ours, X, Y, epochs=1, fit={"batch_size": 9, "shuffle": False}, strategy=strategy
    )
    assert_same_weights(ours.get_weights(), plain.get_weights())
    assert list(history.history) == ["own"]


@pytest.mark.long
def test_shuffled_arrays_under_half_precision_and_xla():
    weights = []
    for knobs in ({}, {"strategy": "multi_worker", "xla": True}):
        keras.utils.set_random_seed(3)
        model = models.model()
        _, training = trained(model, X, Y, fit={"batch_size": BATCH}, precision="fp16", **knobs)
        assert training.ignored == {}
        weights.append(model.get_weights())
    tf.random.set_seed(None)
    assert_same_weights(*weights, tolerance=5e-3)
    assert np.abs(weights[0][0] - models.model().get_weights()[0]).max() > 0.05


@pytest.mark.long
def test_coded_workers_agree_on_dropout_and_augmentation_and_count_their_bytes():
    model = models.model(keras.layers.BatchNormalization(), keras.layers.Dropout(0.2))
    history, training = trained(
        model, models.shuffled(), epochs=6, strategy="coded", replicas=3, coding="xor"
    )
    assert history.history["loss"][-1] < history.history["loss"][0]
    # Padded to K·r.
    gradient = 4 * 6 * -(-sum(int(np.prod(w.shape)) for w in model.trainable_weights) // 6)
    assert training.bytes_per_step == 3 * gradient
    assert np.abs(model.layers[1].moving_mean.numpy()).max() > 0


def test_coded_workers_that_disagree_are_caught():
    def by_process(a, b):
        import os

        return a + tf.numpy_function(lambda: np.float32(os.getpid() % 7), [], tf.float32), b

    data = models.rows().map(by_process).map(lambda a, b: (tf.ensure_shape(a, [6]), b)).batch(BATCH)
    model = models.model()
    with pytest.raises(wb.WorkloadError, match="different gradients for the same shard"):
        trained(model, data, strategy="coded")
    assert_same_weights(model.get_weights(), models.model().get_weights(), 0)


@pytest.mark.parametrize(
    "knobs",
    helpers.long_except([{}, {"accumulate": 2, "steps_per_execution": 4, "precision": "fp16"}], 0),
    ids=str,
)
def test_the_parameter_server_learns_and_loses_no_update(knobs):
    model = models.model(optimizer=keras.optimizers.Adam(0.03))
    history, training = trained(
        model,
        models.shuffled(),
        epochs=10,
        fit={"validation_data": (X, Y)},
        strategy="parameter_server",
        **knobs,
    )
    assert history.history["val_accuracy"][-1] > 0.85
    assert (training.ignored, training.staleness >= 0) == ({}, True)
    if not knobs:  # loss scaling may skip an update
        assert int(model.optimizer.iterations) == 60
        assert 0 < training.staleness < 3
