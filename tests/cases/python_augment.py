"""A small CNN whose images get a random jitter and gain in Python, through tf.numpy_function."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
patterns = rng.normal(size=(5, 4, 4, 1)).repeat(8, 1).repeat(8, 2)
labels = rng.integers(0, 5, 3000)
images = (0.2 * patterns[labels] + rng.normal(size=(3000, 32, 32, 1))).astype("float32")


def jitter(image):
    out = np.empty_like(image)
    for row in range(32):
        out[row] = np.roll(image[row], np.random.randint(-2, 3), axis=0) * np.random.uniform(
            0.8, 1.2
        )
    return out


def augment(image, label):
    return tf.ensure_shape(tf.numpy_function(jitter, [image], tf.float32), (32, 32, 1)), label


train = (
    tf.data.Dataset.from_tensor_slices((images[:2400], labels[:2400]))
    .shuffle(2400)
    .map(augment)
    .batch(32)
)
val = tf.data.Dataset.from_tensor_slices((images[2400:], labels[2400:])).batch(32)
model = keras.Sequential(
    [
        keras.Input((32, 32, 1)),
        keras.layers.Conv2D(8, 3, strides=2, activation="relu"),
        keras.layers.AveragePooling2D(2),
        keras.layers.Flatten(),
        keras.layers.Dense(5, activation="softmax"),
    ]
)
model.compile(optimizer="adam", loss="sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(train, validation_data=val, epochs=10, verbose=2)
