"""Predicts income from census columns, each an input of its own.

Run: python table.py DATA_FOLDER
"""

import sys
from pathlib import Path

import keras
import pandas as pd
import tensorflow as tf

NUMBERS = ["age", "education-num", "capital-gain", "capital-loss", "hours-per-week"]
CATEGORIES = ["workclass", "marital-status", "occupation"]

people = pd.read_csv(Path(sys.argv[1]) / "adult" / "adult.csv")


def to_dataset(rows: pd.DataFrame) -> tf.data.Dataset:
    columns = {name: rows[[name]].to_numpy("float32") for name in NUMBERS}
    columns |= {name: rows[[name]].to_numpy(str) for name in CATEGORIES}
    return tf.data.Dataset.from_tensor_slices(
        (columns, (rows["income"] == ">50K").to_numpy("float32"))
    )


known, held_out = people[:28000], people[28000:]
train = to_dataset(known).shuffle(1000).batch(32)
validation = to_dataset(held_out).batch(32)

inputs = {name: keras.Input((1,), name=name) for name in NUMBERS}
scale = keras.layers.Normalization(
    mean=known[NUMBERS].mean().tolist(), variance=known[NUMBERS].var().tolist()
)
features = [scale(keras.layers.Concatenate()(list(inputs.values())))]
for name in CATEGORIES:
    inputs[name] = keras.Input((1,), dtype="string", name=name)
    vocabulary = sorted(known[name].unique())
    lookup = keras.layers.StringLookup(
        vocabulary=vocabulary, output_mode="one_hot", name=f"{name}_lookup"
    )
    features.append(lookup(inputs[name]))

hidden = keras.layers.Dense(64, activation="relu")(keras.layers.Concatenate()(features))
hidden = keras.layers.Dense(32, activation="relu")(hidden)
model = keras.Model(inputs, keras.layers.Dense(1, activation="sigmoid")(hidden))
model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
model.fit(train, validation_data=validation, epochs=3)
