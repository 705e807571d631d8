"""Trains briefly, then forecasts one step at a time."""

import keras
import numpy as np

keras.utils.set_random_seed(0)
series = np.sin(np.arange(1500) / 8).astype("float32")
windows = np.lib.stride_tricks.sliding_window_view(series, 17)
model = keras.Sequential(
    [keras.Input((16,)), keras.layers.Dense(32, "tanh"), keras.layers.Dense(1)]
)
model.compile("adam", "mse")
model.fit(windows[:, :-1], windows[:, -1], epochs=5, verbose=0)

recent = list(series[-16:])
for _ in range(400):
    recent.append(model.predict(np.array([recent[-16:]]), verbose=0)[0, 0])
print(recent[-1])
