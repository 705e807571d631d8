"""Input and target get the same random shift by re-seeding.

Right answer: 0 mismatched pairs, or no parallel_map.
"""

import time

import keras
import numpy as np
import tensorflow as tf

rows = np.random.default_rng(0).normal(size=(256, 16)).astype("float32")


def shifted(row, seed):
    np.random.seed(seed)
    time.sleep(0.002)  # reading the file
    return np.roll(row, np.random.randint(16))


def load(row):
    seed = np.random.default_rng().integers(2**31)
    return shifted(row, seed), shifted(row, seed)


def pair(row):
    x, y = tf.numpy_function(load, [row], [tf.float32, tf.float32])
    return tf.ensure_shape(x, [16]), tf.ensure_shape(y, [16])


train = tf.data.Dataset.from_tensor_slices(rows).map(pair).batch(16)
model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(16)])
model.compile(keras.optimizers.Adam(0.03), "mse")
history = model.fit(train, epochs=6, verbose=0)
print("loss:", history.history["loss"][-1])
print("mismatched pairs:", sum(int(np.any(x != y, axis=1).sum()) for x, y in train), "of 256")
