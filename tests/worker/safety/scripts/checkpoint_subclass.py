"""A batch hook in a subclass of ModelCheckpoint must run 16 times, so no steps are fused."""

import keras
import numpy as np

keras.utils.set_random_seed(0)
x = np.random.normal(size=(64, 4)).astype("float32")
y = x.sum(1, keepdims=True)
model = keras.Sequential(
    [keras.Input((4,)), keras.layers.Dense(8, activation="relu"), keras.layers.Dense(1)]
)
model.compile("sgd", "mse")


class Mine(keras.callbacks.ModelCheckpoint):
    calls = 0

    def on_train_batch_end(self, batch, logs=None):
        Mine.calls += 1


model.fit(x, y, batch_size=8, epochs=2, verbose=0, callbacks=[Mine("m.keras")])
print("RESULT", Mine.calls)
