"""A classifier that tells spam from other text messages. Run: python text.py DATA_FOLDER"""

import sys
from pathlib import Path

import keras
import pandas as pd
import tensorflow as tf

messages = pd.read_csv(Path(sys.argv[1]) / "sms-spam" / "sms-spam.csv", keep_default_na=False)
messages = messages.sample(frac=1, random_state=0)
texts, spam = messages["text"].tolist(), messages["spam"].to_numpy("float32")

vectorize = keras.layers.TextVectorization(max_tokens=5000, output_sequence_length=40)
vectorize.adapt(texts[:4000])


def tokenize(text: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return vectorize(text), label


train = (
    tf.data.Dataset.from_tensor_slices((texts[:4000], spam[:4000]))
    .shuffle(4000)
    .batch(32)
    .map(tokenize)
)
validation = tf.data.Dataset.from_tensor_slices((texts[4000:], spam[4000:])).batch(32).map(tokenize)

model = keras.Sequential(
    [
        keras.Input((40,), dtype="int64"),
        keras.layers.Embedding(5000, 32),
        keras.layers.Conv1D(32, 5, activation="relu"),
        keras.layers.GlobalMaxPooling1D(),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
model.fit(train, validation_data=validation, epochs=3)
