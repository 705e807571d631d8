"""An endless generator.

Right answer: cache is ignored ("the data never ends"); it could never fill, only grow.
"""

import time

import keras
import numpy as np
import psutil
import tensorflow as tf


def batches():
    while True:
        for index in range(20):
            time.sleep(0.01)  # reading a file
            yield np.full((32, 8192), index / 20, "float32"), np.full((32,), index % 2, "float32")


spec = (tf.TensorSpec((32, 8192)), tf.TensorSpec((32,)))
train = tf.data.Dataset.from_generator(batches, output_signature=spec)
model = keras.Sequential([keras.Input((8192,)), keras.layers.Dense(1, "sigmoid")])
model.compile("adam", "binary_crossentropy")
seen = []
watch = keras.callbacks.LambdaCallback(
    on_epoch_end=lambda *_: seen.append(psutil.Process().memory_info().rss >> 20)
)
model.fit(train, steps_per_epoch=60, epochs=5, verbose=0, callbacks=[watch])
print("MB after each epoch:", seen)
