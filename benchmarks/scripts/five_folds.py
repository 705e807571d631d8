"""Cross-validation: one call of fit that runs five times, on a new model each time."""

import keras
import numpy as np

keras.utils.set_random_seed(0)
x = np.random.normal(size=(4000, 20)).astype("float32")
y = (x[:, 0] * x[:, 1] > 0).astype("float32")


def build():
    model = keras.Sequential(
        [keras.Input((20,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(1, "sigmoid")]
    )
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    return model


scores = []
for fold in range(5):
    held = np.arange(len(x)) % 5 == fold
    model = build()
    model.fit(x[~held], y[~held], validation_data=(x[held], y[held]), epochs=15, verbose=0)
    scores.append(model.evaluate(x[held], y[held], verbose=0)[1])
print(np.mean(scores))
