"""What speaks against a direct call, or a larger batch, on real models."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

from workbench.dry_run.keras_calls import KerasCall

pytestmark = pytest.mark.quick
X = np.random.default_rng(0).normal(size=(100, 4))
Y = (X[:, 0] > 0) * 1.0


class OwnStep(keras.Sequential):
    def train_step(self, data):
        x, y = data
        return super().train_step((x, y))


def model_of(*middle, cls=keras.Sequential, batch_size=None, **options):
    last = layers.Dense(1, kernel_initializer="ones")
    model = cls([keras.Input((4,), batch_size), *middle, last])
    model.compile(**{"optimizer": "sgd", "loss": "mse", "run_eagerly": True} | options)
    return model


def call_of(kind, model, *args, **kwargs):
    return KerasCall(kind, getattr(keras.Model, kind), model, args, kwargs | {"verbose": 0})


def batch_f1(y_true, y_pred):
    return tf.reduce_max(y_pred)


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (model_of, {"epochs": 2}, "several epochs"),
        (model_of, {"validation_split": 0.5}, "`validation_split`"),
        (lambda: model_of(cls=OwnStep), {}, "its own `train_step`"),
        (lambda: model_of(layers.Dropout(0.5)), {}, "With shuffle=False"),
        (lambda: model_of(optimizer=keras.optimizers.SGD(use_ema=True)), {}, "moving average"),
    ],
)
def test_a_fit_that_does_more_than_a_step_is_not_direct(make, options, reason):
    assert reason in call_of("fit", make(), X[:4], Y[:4], **options).against_direct_call()


def test_dropout_is_no_obstacle_if_the_rows_keep_their_order():
    model = model_of(layers.Dropout(0.5))
    assert not call_of("fit", model, X[:4], Y[:4], shuffle=False).against_direct_call()
    assert not call_of("fit", model, X[:1], Y[:1], callbacks=[]).against_direct_call()


def test_a_direct_fit_on_tables_gives_the_history_and_the_weights_of_fit():
    table = pd.DataFrame(X[:4]).assign(flag=[True, False] * 2).drop(columns=0)
    calls = [
        call_of("fit", model_of(), table, pd.Series(Y[:4]), class_weight={0: 1, 1: 3}) for _ in "ab"
    ]
    assert calls[1].run_directly().history["loss"] == pytest.approx(calls[0].run().history["loss"])
    np.testing.assert_allclose(*(call.model.get_weights()[0] for call in calls), rtol=1e-5)
    assert calls[0].conversions == {
        "x": '.to_numpy("float32")',
        "y": '.to_numpy("float32")[:, None]',
    }


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (model_of, {"steps": 2}, "`steps`"),
        (lambda: model_of(batch_size=32), {}, "fixed batch size"),
        (lambda: model_of(metrics=[batch_f1]), {}, "a metric of your own"),
    ],
)
def test_a_larger_batch_is_ruled_out_without_running(make, options, reason):
    assert reason in call_of("evaluate", make(), X, Y, **options).against_larger_batch()


def test_a_larger_batch_is_tried_on_the_calls_own_rows():
    plain = call_of("evaluate", model_of(metrics=["mae"]), X, Y)
    assert not (plain.against_larger_batch() or plain.try_larger_batch())
    summed = model_of(loss=keras.losses.MeanSquaredError(reduction="sum"))
    assert "depend on the batch" in call_of("evaluate", summed, X, Y).try_larger_batch()
    centred = model_of(layers.Lambda(lambda rows: rows - tf.reduce_mean(rows, 0)))
    assert "depend on the batch" in call_of("predict", centred, X).try_larger_batch()
