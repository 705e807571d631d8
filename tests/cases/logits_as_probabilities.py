"""The last layer gives logits, but the loss expects probabilities: from_logits=True is missing."""

import keras
import numpy as np

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
centres = rng.normal(size=(10, 32))
y = rng.integers(0, 10, 4096)
x = (centres[y] + rng.normal(size=(4096, 32))).astype("float32")

model = keras.Sequential(
    [
        keras.Input((32,)),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dense(10),
    ]
)
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(), metrics=["accuracy"])
model.fit(x, y, batch_size=32, epochs=5, validation_split=0.2, verbose=0)
