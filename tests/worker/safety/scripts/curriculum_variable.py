"""A callback raises a tf.Variable that a map reads.

Right answer: no cache behind that map; the scale reaches 3.
"""

import keras
import numpy as np
import tensorflow as tf

strength = tf.Variable(1.0, trainable=False)
x, y = np.ones((256, 8), "float32"), np.zeros(256, "float32")
train = (
    tf.data.Dataset.from_tensor_slices((x, y))
    .map(lambda a, b: (a * strength, b))
    .shuffle(256)
    .batch(32)
)
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
model.compile("adam", "mse")
harder = keras.callbacks.LambdaCallback(
    on_epoch_begin=lambda epoch, _: strength.assign(epoch + 1.0)
)
model.fit(train, epochs=3, verbose=0, callbacks=[harder])
print("scale of the data in the last epoch:", float(next(iter(train))[0][0, 0]))
