"""A callback sorts all weights in NumPy after every batch, which costs more than the step."""

import keras
import numpy as np

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = rng.normal(size=(4096, 128)).astype("float32")
y = (x @ rng.normal(size=(128, 5))).argmax(1)


class WeightSpread(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.spread = [np.percentile(w, [1, 25, 50, 75, 99]) for w in self.model.get_weights()]


model = keras.Sequential(
    [
        keras.Input((128,)),
        keras.layers.Dense(512, activation="relu"),
        keras.layers.Dense(512, activation="relu"),
        keras.layers.Dense(5, activation="softmax"),
    ]
)
model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, batch_size=32, epochs=3, verbose=0, callbacks=[WeightSpread()])
