"""A loss broadcasts outputs (n, 1) and labels (n,) to (n, n), so the model learns the mean."""

import keras
import numpy as np

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = rng.normal(size=(4096, 16)).astype("float32")
y = (x @ rng.normal(size=16)).astype("float32")


class SquaredError(keras.losses.Loss):
    def call(self, labels, outputs):
        return keras.ops.mean(keras.ops.square(labels - outputs), axis=-1)


model = keras.Sequential(
    [
        keras.Input((16,)),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dense(1),
    ]
)
model.compile("adam", SquaredError(), metrics=["mae"])
model.fit(x, y, batch_size=32, epochs=5, validation_split=0.2, verbose=0)
