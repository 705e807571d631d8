"""The validation set is batched one example at a time, so validating takes most of each epoch."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = rng.normal(size=(10240, 32)).astype("float32")
y = (x @ rng.normal(size=(32, 5))).argmax(1)
train = tf.data.Dataset.from_tensor_slices((x[:8192], y[:8192])).shuffle(8192).batch(64)
val = tf.data.Dataset.from_tensor_slices((x[8192:], y[8192:])).batch(1)

model = keras.Sequential(
    [
        keras.Input((32,)),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dense(5, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(train, validation_data=val, epochs=3, verbose=0)
