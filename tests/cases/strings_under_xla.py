"""The model looks up strings inside a function compiled with XLA, which has no string type."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
words = [f"item{i}" for i in range(50)]
ids = rng.integers(0, 50, 2048)
train = tf.data.Dataset.from_tensor_slices(
    (np.array(words)[ids], (ids % 2).astype("float32"))
).batch(32)


class Scorer(keras.Model):
    def __init__(self):
        super().__init__()
        self.lookup = keras.layers.StringLookup(vocabulary=words)
        self.table = keras.layers.Embedding(51, 8)
        self.head = keras.layers.Dense(1, activation="sigmoid")

    @tf.function(jit_compile=True)
    def encode(self, names):
        return self.lookup(names)

    def call(self, names):
        return self.head(self.table(self.encode(names)))


model = Scorer()
model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
model.fit(train, epochs=3, verbose=0)
