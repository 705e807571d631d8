"""recurrent_dropout takes the LSTM off its fast path: cuDNN on a GPU, one product on a CPU."""

import keras
import numpy as np

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = rng.normal(size=(1024, 60, 16)).astype("float32")
y = (x[:, -5:, 0].sum(1) > 0).astype("float32")

model = keras.Sequential(
    [
        keras.Input((60, 16)),
        keras.layers.LSTM(64, recurrent_dropout=0.2),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
model.fit(x, y, batch_size=32, epochs=3, verbose=0)
