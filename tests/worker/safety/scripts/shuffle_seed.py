"""The script is reproducible through shuffle(seed=7).

After precompute, two runs must still print the same RESULT.
"""

import keras
import numpy as np
import tensorflow as tf

x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
y = x.sum(1, keepdims=True)
init = keras.initializers.GlorotUniform(seed=1)
model = keras.Sequential(
    [
        keras.Input((4,)),
        keras.layers.Dense(8, kernel_initializer=init, trainable=False),
        keras.layers.Dense(1, kernel_initializer=init),
    ]
)
model.compile("sgd", "mse")
train = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(64, seed=7).batch(8)
model.fit(train, epochs=2, verbose=0)
print("RESULT", round(float(sum(np.abs(w).sum() for w in model.get_weights())), 4))
