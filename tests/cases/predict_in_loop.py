"""Every few batches a callback builds a new model and calls predict, which traces it anew."""

import keras
import numpy as np

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = rng.normal(size=(2048, 32)).astype("float32")
y = (x @ rng.normal(size=(32, 5))).argmax(1)

inputs = keras.Input((32,))
hidden = keras.layers.Dense(64, activation="relu")(inputs)
model = keras.Model(inputs, keras.layers.Dense(5, activation="softmax")(hidden))


class DeadUnits(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if batch % 2 == 0:
            probe = keras.Model(self.model.input, self.model.layers[1].output)
            self.dead = (probe.predict(x[:32], verbose=0) == 0).mean()


model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, batch_size=32, epochs=3, verbose=0, callbacks=[DeadUnits()])
