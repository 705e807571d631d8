"""Reads model.history after fit. Right answer: the patched script prints the losses too."""

import keras
import numpy as np

x = np.random.default_rng(0).normal(size=(256, 16)).astype("float32")
y = (x[:, 0] > 0).astype("float32")
model = keras.Sequential(
    [
        keras.Input((16,)),
        keras.layers.Dense(64, "relu", trainable=False),
        keras.layers.Dense(1, "sigmoid"),
    ]
)
model.compile("adam", "binary_crossentropy")
model.fit(x, y, epochs=2, verbose=0)
print(model.history.history["loss"])
