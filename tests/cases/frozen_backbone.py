"""Transfer learning: a trainable head on a frozen ResNet50V2, fed by tf.data."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
patterns = rng.uniform(0, 255, (5, 4, 4, 3)).repeat(8, 1).repeat(8, 2)
labels = rng.integers(0, 5, 800)
images = (0.4 * patterns[labels] + 0.6 * rng.uniform(0, 255, (800, 32, 32, 3))).astype("uint8")


def prepare(image, label):
    return keras.applications.resnet_v2.preprocess_input(tf.cast(image, tf.float32)), label


train = (
    tf.data.Dataset.from_tensor_slices((images[:640], labels[:640]))
    .shuffle(640)
    .map(prepare)
    .batch(32)
)
val = tf.data.Dataset.from_tensor_slices((images[640:], labels[640:])).map(prepare).batch(32)

base = keras.applications.ResNet50V2(
    weights=None, include_top=False, input_shape=(32, 32, 3), pooling="avg"
)
base.trainable = False
inputs = keras.Input((32, 32, 3))
x = base(inputs, training=False)
x = keras.layers.Dense(64, activation="relu")(x)
x = keras.layers.Dropout(0.2)(x)
model = keras.Model(inputs, keras.layers.Dense(5, activation="softmax")(x))
model.compile(optimizer="adam", loss="sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(train, validation_data=val, epochs=10, verbose=2)
