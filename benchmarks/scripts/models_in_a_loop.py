"""A grid search that builds nine models."""

import keras
import numpy as np

rng = np.random.default_rng(0)
x = rng.normal(size=(256, 1000)).astype("float32")
y = (x[:, :50].sum(1) > 0).astype("float32")


def score(width, rate):
    model = keras.Sequential(
        [
            keras.Input((1000,)),
            keras.layers.Dense(width, activation="relu"),
            keras.layers.Dense(1, activation="sigmoid"),
        ]
    )
    model.compile(keras.optimizers.Adam(rate), "binary_crossentropy")
    return model.fit(x, y, epochs=2, batch_size=64, verbose=0).history["loss"][-1]


used = []
for width in (2000, 2200, 2400):
    for rate in (1e-4, 3e-4, 1e-3):
        loss = score(width, rate)
        used.append(int(open("/proc/self/statm").read().split()[1]) // 256)
        print(width, rate, round(loss, 3))
print("MB", used)
