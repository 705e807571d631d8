"""Classify short messages with an LSTM; TextVectorization pads every one to 200 tokens."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
labels = rng.integers(0, 2, 2400)
lengths = np.clip(rng.lognormal(2.6, 0.5, 2400).astype(int), 4, 150)
texts = [
    " ".join(
        f"w{rng.integers(20) + 20 * y if rng.random() < 0.25 else rng.integers(500)}"
        for _ in range(n)
    )
    for y, n in zip(labels, lengths, strict=True)
]

vectorize = keras.layers.TextVectorization(max_tokens=1000, output_sequence_length=200)
vectorize.adapt(texts[:2000])
train = tf.data.Dataset.from_tensor_slices((texts[:2000], labels[:2000])).shuffle(2000).batch(32)
train = train.map(lambda text, label: (vectorize(text), label))
val = tf.data.Dataset.from_tensor_slices((texts[2000:], labels[2000:])).batch(32)
val = val.map(lambda text, label: (vectorize(text), label))

model = keras.Sequential(
    [
        keras.layers.Embedding(1000, 32, mask_zero=True),
        keras.layers.LSTM(64),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(optimizer="adam", loss="binary_crossentropy", metrics=["accuracy"])
history = model.fit(train, validation_data=val, epochs=5, verbose=2)
