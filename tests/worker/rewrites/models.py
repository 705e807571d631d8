"""Pieces of scripts.

Their jobs have no randomness unless a test adds some, so two runs can be compared.
"""

SEEDED = "keras.utils.set_random_seed(0)\n"
FROZEN = (
    SEEDED
    + """
def frozen(*parts):
    base = keras.Sequential([keras.Input((4,)), *parts], name="base")
    base.trainable = False
    return base
def on(*parts, **options):
    return small(keras.Input((4,)), *parts, metrics=["accuracy"], **options)
train, val, sample = rows.take(192).batch(16), rows.skip(192).batch(16), x[:3]
"""
)
PADDED = (
    SEEDED
    + """
generator = np.random.default_rng(0)
lists = [generator.integers(1, 20, generator.integers(2, 9)) for _ in range(96)]
ids, front = (keras.utils.pad_sequences(lists, 30, padding=side) for side in ("post", "pre"))
labels, sample = (ids[:, 0] % 2).astype("float32"), ids[:3]
def batches(*parts):
    return tf.data.Dataset.from_tensor_slices(parts).batch(16)
def words(**options):
    return layers.Embedding(20, 4, **{"mask_zero": True, "name": "words", **options})
"""
)
PYTHON = (
    SEEDED
    + """
sample = x[:3]
def through(a, b):
    return tf.ensure_shape(tf.numpy_function(work, [a], tf.float32), [4]), b
"""
)
