"""The rows are sorted by class, so validation_split holds out a class that training never sees."""

import keras
import numpy as np

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
centres = rng.normal(size=(5, 20))
y = np.sort(rng.permutation(4000) % 5)
x = (centres[y] + rng.normal(size=(4000, 20))).astype("float32")

model = keras.Sequential(
    [
        keras.Input((20,)),
        keras.layers.Dense(32, activation="relu"),
        keras.layers.Dense(5, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, batch_size=32, epochs=5, validation_split=0.2, shuffle=True, verbose=0)
