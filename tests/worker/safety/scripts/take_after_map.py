"""The usual take/skip split.

Right answer: with a cache, `load` runs 400 times in all, not 400 times an epoch.
"""

import time

import keras
import numpy as np
import tensorflow as tf


def load(index):
    time.sleep(0.001)
    load.calls += 1
    return np.full(8, index / 500, "float32")


def example(index):
    return tf.ensure_shape(tf.numpy_function(load, [index], tf.float32), [8]), index % 2


load.calls = 0
data = tf.data.Dataset.range(500).map(example)
train = data.take(400).shuffle(100).batch(32)
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1, "sigmoid")])
model.compile("adam", "binary_crossentropy")
model.fit(train, epochs=4, verbose=0)
print("loads:", load.calls)
