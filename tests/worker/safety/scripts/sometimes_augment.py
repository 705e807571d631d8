"""precompute is ignored: a layer before the frozen one flips half of the training batches."""

import keras
import numpy as np
import tensorflow as tf


class SometimesFlip(keras.layers.Layer):
    def call(self, x, training=False):
        if not training:
            return x
        return tf.cond(tf.random.uniform(()) > 0.5, lambda: tf.reverse(x, [1]), lambda: x)


rng = np.random.default_rng(0)
x = rng.normal(size=(1024, 16)).astype("float32")
y = (x[:, :4].sum(1) > 0).astype("float32")
x[:, 12:] = 0  # in training the pattern is always on the left; the flip teaches the right side
base = keras.layers.Dense(128, "relu", trainable=False)
model = keras.Sequential(
    [keras.Input((16,)), SometimesFlip(), base, keras.layers.Dense(1, "sigmoid")]
)
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])
model.fit(x, y, epochs=10, verbose=0)
print("accuracy on mirrored inputs:", model.evaluate(x[:, ::-1], y, verbose=0)[1])
