"""A small CNN on Fashion-MNIST, from PNG files held in memory. Run: python images.py DATA_FOLDER"""

import gzip
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

folder = Path(sys.argv[1]) / "fashion-mnist"
pixels = np.frombuffer(
    gzip.decompress((folder / "t10k-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
)
labels = np.frombuffer(
    gzip.decompress((folder / "t10k-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8
)
pngs = tf.io.encode_png(pixels.reshape(-1, 28, 28, 1))


def decode(png: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    image = tf.ensure_shape(tf.io.decode_png(png, channels=1), (28, 28, 1))
    return tf.cast(image, tf.float32) / 255, label


def augment(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    image = tf.image.random_flip_left_right(image)
    return tf.image.random_brightness(image, 0.1), label


train = tf.data.Dataset.from_tensor_slices((pngs[:9000], labels[:9000]))
train = train.shuffle(9000).map(decode).map(augment).batch(32)
validation = tf.data.Dataset.from_tensor_slices((pngs[9000:], labels[9000:])).map(decode).batch(32)

model = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        keras.layers.Conv2D(16, 3, padding="same", activation="relu"),
        keras.layers.BatchNormalization(momentum=0.9),
        keras.layers.MaxPooling2D(),
        keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
        keras.layers.BatchNormalization(momentum=0.9),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(train, validation_data=validation, epochs=3)
