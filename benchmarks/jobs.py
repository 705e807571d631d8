"""Whole jobs, each with the change that an expert would make, as pairs of old and new text."""

from pathlib import Path

from common import IMAGES, PRELUDE

CASES = Path(__file__).parents[1] / "tests" / "cases"

OWN = {
    "padded_in_front": """
rng = np.random.default_rng(0)
y = rng.integers(0, 3, 3000)
reviews = [rng.integers(1, 300 + 300 * label, rng.integers(5, 40)) for label in y]
x = keras.utils.pad_sequences(reviews, 150)
ids = keras.Input((150,), dtype="int32")
hidden = layers.Bidirectional(layers.GRU(24))(layers.Embedding(1000, 24, mask_zero=True)(ids))
model = keras.Model(ids, layers.Dense(3, "softmax")(hidden))
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, batch_size=50, epochs=6, validation_split=0.2)
""",
    "frozen_with_checkpoints": """
rng = np.random.default_rng(0)
x, y = rng.uniform(0, 255, (1200, 64, 64, 3)).astype("float32"), rng.integers(0, 4, 1200)
base = keras.applications.MobileNet(weights=None, include_top=False, input_shape=(64, 64, 3), alpha=0.5)
base.trainable = False
top = [layers.GlobalAveragePooling2D(), layers.Dropout(0.2), layers.Dense(4, "softmax")]
model = keras.Sequential([keras.Input((64, 64, 3)), layers.Rescaling(1 / 255), base, *top])
model.compile("adam", "sparse_categorical_crossentropy", metrics=[keras.metrics.SparseCategoricalAccuracy()])
callbacks = [keras.callbacks.ModelCheckpoint("a.weights.h5", save_weights_only=True), keras.callbacks.CSVLogger("log")]
model.fit(x[:1000], y[:1000], epochs=12, validation_data=(x[1000:], y[1000:]), callbacks=callbacks, verbose=2)
""",
    "map_of_rows": """
def features(row, label):
    row = row + tf.random.normal(tf.shape(row), stddev=0.01)
    waves = [f(row * k) for k in (1.0, 2.0, 3.0, 4.0, 5.0, 6.0) for f in (tf.sin, tf.cos)]
    return tf.concat([row, *waves], -1), label
train = rows(30_000).shuffle(4096).map(features).batch(256)
model = compiled(keras.Input((208,)), layers.Dense(32, "relu"))
model.fit(train, epochs=5, verbose=2)
""",
    "python_batches": """
class Walks(keras.utils.PyDataset):
    def __len__(self):
        return 60
    def __getitem__(self, index):
        walks = np.zeros((32, 16), "float32")
        for row in range(32):
            for step in range(600):
                walks[row, step % 16] += np.random.normal()
        return walks, np.arange(32) % 4
train = Walks()
model = mlp()
model.fit(train, epochs=8, verbose=2)
""",
}

_TO_PIPELINE = """\
def batches(x, y):
    rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(y)).batch(50)
    return rows.map(lambda x, y: (x[:, -tf.reduce_max(tf.math.count_nonzero(x, 1)) :], y))
model.fit(batches(x[:2400], y[:2400]), epochs=6, validation_data=batches(x[2400:], y[2400:]))
"""
_ON_ARRAYS = """\
features = keras.Sequential(model.layers[:3]).predict(x, batch_size=128, verbose=0)
head = keras.Sequential([keras.Input(features.shape[1:]), *top[1:]])
head.compile("adam", "sparse_categorical_crossentropy", metrics=[keras.metrics.SparseCategoricalAccuracy()])
head.save_weights = model.save_weights
head.fit(features[:1000], y[:1000], epochs=12, validation_data=(features[1000:], y[1000:]),"""
_ON_FEATURES = """\
features = base.predict(tf.data.Dataset.from_tensor_slices((images, labels)).batch(160).map(prepare), verbose=0)
head = keras.Sequential([keras.Input((2048,)), *model.layers[2:]])
head.compile(optimizer="adam", loss="sparse_categorical_crossentropy", metrics=["accuracy"])
train = tf.data.Dataset.from_tensor_slices((features[:640], labels[:640])).shuffle(640).batch(32)
val = tf.data.Dataset.from_tensor_slices((features[640:], labels[640:])).batch(32)
history = head.fit("""

BY_HAND = {
    "frozen_backbone": [("history = model.fit(", _ON_FEATURES)],
    "padded_text": [
        (", output_sequence_length=200", ""),
        ("vectorize(text)", "vectorize(text)[:, :200]"),
    ],
    "slow_validation": [(".batch(1)", ".batch(256)")],
    "eager_left_on": [(", run_eagerly=True", "")],
    "padded_in_front": [
        ("Input((150,)", "Input((None,)"),
        ("model.fit(x, y, batch_size=50, epochs=6, validation_split=0.2)\n", _TO_PIPELINE),
    ],
    "frozen_with_checkpoints": [
        (
            "model.fit(x[:1000], y[:1000], epochs=12, validation_data=(x[1000:], y[1000:]),",
            _ON_ARRAYS,
        )
    ],
    "map_of_rows": [(".map(features).batch(256)", ".batch(256).map(features, tf.data.AUTOTUNE)")],
    "python_batches": [("Walks()", "Walks(workers=2, use_multiprocessing=True)")],
}

_OF_CASES = (
    "frozen_backbone",
    "padded_text",
    "python_augment",
    "slow_validation",
    "slow_callback",
    "eager_left_on",
)
# Each job's source, and its arguments.
JOBS = {name: ((CASES / f"{name}.py").read_text(), []) for name in _OF_CASES}
JOBS |= {
    name: (IMAGES[0].with_name(f"{name}.py").read_text(), [IMAGES[1]])
    for name in ("images", "text", "table")
}
JOBS |= {name: (PRELUDE + body, []) for name, body in OWN.items()}
