"""Small workloads that live in the test's own process."""

import keras
import numpy as np
import tensorflow as tf

# 61 rows leave a last batch of one, so some shards are empty.
X = np.random.default_rng(0).normal(size=(61, 6)).astype("float32")
Y = (X[:, 0] + X[:, 1] > 0).astype("float32")
BATCH = 12


def model(*between, optimizer=None, kind=keras.Sequential):
    def dense(name, units, seed, activation):
        start = keras.initializers.GlorotUniform(seed)
        return keras.layers.Dense(
            units, activation, kernel_initializer=start, kernel_regularizer="l2", name=name
        )

    layers = [dense("hidden", 15, 1, "tanh"), *between, dense("out", 1, 2, "sigmoid")]
    made = kind([keras.Input((6,)), *layers])
    # Clipping shows whether the optimizer sees the whole batch's gradient.
    optimizer = optimizer or keras.optimizers.SGD(0.3, momentum=0.9, global_clipnorm=0.25)
    made.compile(optimizer, "binary_crossentropy", metrics=["accuracy"])
    return made


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def in_order():
    return rows().map(lambda a, b: (a * 2, b)).batch(BATCH)


def shuffled():
    return (
        rows()
        .shuffle(61, seed=5)
        .map(lambda a, b: (a + tf.random.normal([6], stddev=0.1), b))
        .batch(BATCH)
    )


def assert_same_weights(one, other, tolerance=1e-5):
    for mine, theirs in zip(one, other, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=tolerance, rtol=0)
