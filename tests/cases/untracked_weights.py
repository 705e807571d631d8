"""A layer keeps its kernel in a tf.Variable, which Keras 3 does not track, and so never trains."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = rng.normal(size=(4096, 64)).astype("float32")
y = (x @ rng.normal(size=(64, 4))).argmax(1)


class Project(keras.layers.Layer):
    def build(self, shape):
        self.kernel = tf.Variable(keras.initializers.GlorotUniform()((shape[-1], 8)))

    def call(self, inputs):
        return tf.matmul(inputs, self.kernel)


model = keras.Sequential(
    [keras.Input((64,)), Project(), keras.layers.Dense(4, activation="softmax")]
)
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, batch_size=32, epochs=5, validation_split=0.2, verbose=0)
