"""Models and data as people write them.

Each ends in `model.fit(`, and follows the prelude of tests/helpers.py.
"""

HELPER = """\
import tensorflow as tf

SCALE = 1.0

def scaled(a, b):
    tf.debugging.assert_equal(SCALE, 3.0)
    return a * SCALE, b
"""

# name -> (code, knobs to try besides batch_size=8)
GALLERY = {
    "unbuilt subclass with custom parts and no get_config": (
        """
        class Scale(layers.Layer):
            def __init__(self, factor):
                super().__init__()
                self.factor = factor
            def build(self, shape):
                self.gain = self.add_weight(shape=(shape[-1],), initializer="ones")
            def call(self, inputs):
                return inputs * self.gain * self.factor
        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.blocks = [Scale(2.0), layers.Dense(4), layers.Dropout(0.1)]
                self.heads = {"out": layers.Dense(1)}
            def call(self, inputs):
                hidden = inputs
                for block in self.blocks:
                    hidden = block(hidden)
                return self.heads["out"](hidden + inputs)
        class Distance(keras.losses.Loss):
            def __init__(self, power):
                super().__init__()
                self.power = power
            def call(self, truth, guess):
                return tf.abs(truth - guess[:, 0]) ** self.power
        class Seen(keras.metrics.Metric):
            def __init__(self):
                super().__init__()
                self.total = self.add_variable((), "zeros")
            def update_state(self, truth, guess, sample_weight=None):
                self.total.assign_add(1.0)
            def result(self):
                return self.total
        model = Net()
        model.compile("adam", Distance(2), metrics=[Seen()])
        model.fit(x, y)
        """,
        {"precision": "bf16"},
    ),
    "several outputs with sample weights": (
        """
        inputs = keras.Input((4,))
        shared = layers.Dense(8)(inputs)
        model = keras.Model(inputs, {"a": layers.Dense(1, name="a")(shared), "b": layers.Dense(4, name="b")(shared) * 2})
        model.compile("adam", {"a": "mse", "b": "mae"}, loss_weights={"a": 1.0, "b": 0.5}, metrics={"a": ["mae"]})
        model.fit(x, {"a": y, "b": x}, sample_weight=np.ones(256), validation_split=0.25)
        """,
        {"precision": "fp16", "strategy": "mirrored"},
    ),
    "already trained, with frozen layers, a schedule and weight decay": (
        """
        optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.01, 100), use_ema=True)
        model = small(keras.Input((4,)), layers.Dense(4, trainable=False), layers.BatchNormalization(), optimizer=optimizer)
        optimizer.exclude_from_weight_decay([model.layers[-1].bias])
        model.train_on_batch(x, y)
        model.predict(x, verbose=0)
        model.fit(x.astype("float64"), y, class_weight={0: 1.0, 1: 3.0}, steps_per_epoch=4)
        """,
        {"strategy": "mirrored"},
    ),
    "masks, a recurrent layer and padded batches": (
        """
        model = small(keras.Input((None,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True), layers.GRU(2))
        data = tf.data.Dataset.range(64).map(lambda i: (tf.range(1, 2 + tf.cast(i % 7, tf.int32)), 1.0))
        model.fit(data.padded_batch(16))
        """,
        {},
    ),
    "pandas": (
        """
        import pandas as pd
        table = pd.DataFrame(x.astype("float64"), columns=list("abcd")).assign(d=range(256))
        model = small()
        model.fit(table, pd.Series(y), validation_split=0.1)
        """,
        {},
    ),
    "ragged input": (
        """
        class Mean(keras.Model):
            def __init__(self):
                super().__init__()
                self.out = layers.Dense(1)
            def call(self, tokens):
                return self.out(tf.reduce_mean(tokens, axis=1)[:, None])
        model = Mean()
        model.compile("sgd", "mse")
        ragged = tf.ragged.constant([[1.0] * (1 + i % 5) for i in range(64)])
        model.fit(tf.data.Dataset.from_tensor_slices((ragged, y[:64])).map(lambda a, b: (a * 2, b)).ragged_batch(16))
        """,
        {"parallel_map": 2},
    ),
    "strings, with a vectorizer in the model": (
        """
        texts = tf.constant(["good day", "bad day", "köln"] * 32)
        vectorize = layers.TextVectorization(output_mode="tf_idf")
        vectorize.adapt(texts)
        model = small(keras.Input((1,), dtype="string"), vectorize)
        model.fit(texts, y[:96])
        """,
        {"precision": "bf16"},
    ),
    "a generator object": (
        """
        def batches(data, *, size):
            while True:
                for start in range(0, 256, size):
                    yield data[start:start + size], y[start:start + size]
        model = small()
        model.fit(batches(x, size=8), steps_per_epoch=10)
        """,
        {},
    ),
    "a generator expression": (
        """
        model = small()
        model.fit(((x[i:i + 8], y[i:i + 8]) for i in range(0, 256, 8)), steps_per_epoch=32)
        """,
        {},
    ),
    "from_generator with arguments": (
        """
        def first(count):
            yield from zip(x[:count], y[:count])
        signature = (tf.TensorSpec([4]), tf.TensorSpec([]))
        model = small()
        model.fit(tf.data.Dataset.from_generator(first, args=(64,), output_signature=signature).shuffle(64).batch(16))
        """,
        {"cache": True},
    ),
    "a PyDataset with a lock and several processes": (
        """
        import threading
        class Batches(keras.utils.PyDataset):
            def __init__(self):
                super().__init__(workers=2, use_multiprocessing=True)
                self.batch_size, self.lock = 16, threading.Lock()
            def __len__(self):
                return 256 // self.batch_size
            def __getitem__(self, index):
                part = slice(index * self.batch_size, (index + 1) * self.batch_size)
                return x[part], y[part]
        model = small()
        model.fit(Batches())
        """,
        {"parallel_map": 3},
    ),
    "TFRecord files, interleaved": (
        """
        for shard in range(2):
            with tf.io.TFRecordWriter(f"part{shard}.tfrecord") as writer:
                for row in x[:64]:
                    writer.write(tf.io.serialize_tensor(row).numpy())
        def parse(record):
            return tf.reshape(tf.io.parse_tensor(record, tf.float32), [4]), 1.0
        files = tf.data.Dataset.list_files("part*.tfrecord")
        data = files.interleave(tf.data.TFRecordDataset, cycle_length=2, num_parallel_calls=2)
        data = data.concatenate(tf.data.TFRecordDataset(["part0.tfrecord"], num_parallel_reads=2))
        model = small()
        model.fit(data.map(parse).shuffle(100).batch(16).repeat(), steps_per_epoch=5)
        """,
        {"parallel_map": "auto", "prefetch": 2},
    ),
    "make_csv_dataset": (
        """
        np.savetxt("rows.csv", np.c_[x, y], delimiter=",", header="a,b,c,d,label", comments="")
        data = tf.data.experimental.make_csv_dataset("rows.csv", 16, label_name="label", num_epochs=1)
        model = small()
        model.fit(data.map(lambda columns, label: (tf.stack(list(columns.values()), 1), label)))
        """,
        {},
    ),
    "lines of text, filtered": (
        """
        np.savetxt("lines.csv", np.c_[x, y], delimiter=",", header="header")
        def parse(line):
            *features, label = tf.io.decode_csv(line, [0.0] * 5)
            return tf.stack(features), label
        model = small()
        model.fit(tf.data.TextLineDataset("lines.csv").skip(1).map(parse).filter(lambda a, b: a[1] > 0).batch(16))
        """,
        {"cache": True},
    ),
    "a zip of batched branches": (
        """
        slices = tf.data.Dataset.from_tensor_slices
        model = small()
        model.fit(tf.data.Dataset.zip(slices(x).batch(16), slices(y).batch(16)))
        """,
        {},
    ),
    "sampling from two datasets": (
        """
        model = small()
        model.fit(tf.data.Dataset.sample_from_datasets([rows.repeat(), rows.repeat()], [0.3, 0.7]).batch(16), steps_per_epoch=9)
        """,
        {},
    ),
    "windows with an inner batch": (
        """
        series = tf.data.Dataset.from_tensor_slices(x[:, 0]).window(5, shift=1, drop_remainder=True)
        model = small()
        model.fit(series.flat_map(lambda w: w.batch(5)).map(lambda w: (w[:4], w[4])).batch(16))
        """,
        {"cache": True},
    ),
    "image_dataset_from_directory, with augmentation layers in a map": (
        """
        for index in range(40):
            os.makedirs(f"images/{index % 2}", exist_ok=True)
            tf.io.write_file(f"images/{index % 2}/{index}.png", tf.io.encode_png(tf.fill((8, 8, 3), np.uint8(index))))
        data = keras.utils.image_dataset_from_directory("images", label_mode="binary", image_size=(8, 8), batch_size=16)
        augment = keras.Sequential([layers.RandomFlip(), layers.RandomRotation(0.1)])
        model = small(keras.Input((8, 8, 3)), layers.Flatten())
        model.fit(data.map(lambda a, b: (augment(a, training=True), b)))
        """,
        {"cache": True, "parallel_map": 2, "strategy": "mirrored"},
    ),
    "text_dataset_from_directory, with lookups in a map": (
        """
        for index in range(40):
            os.makedirs(f"texts/{index % 2}", exist_ok=True)
            tf.io.write_file(f"texts/{index % 2}/{index}.txt", f"word{index % 3}")
        lookup = layers.StringLookup(vocabulary=["word0", "word1", "word2"], output_mode="one_hot")
        table = tf.lookup.StaticVocabularyTable(
            tf.lookup.KeyValueTensorInitializer(["word0"], tf.constant([0], tf.int64)), 2
        )
        data = keras.utils.text_dataset_from_directory("texts", batch_size=16)
        model = small()
        model.fit(data.map(lambda a, b: (lookup(a), table.lookup(a) % 2)))
        """,
        {"cache": True},
    ),
    "timeseries_dataset_from_array": (
        """
        model = small()
        model.fit(keras.utils.timeseries_dataset_from_array(x[:, 0], y, 4, batch_size=16, shuffle=True))
        """,
        {"prefetch": 1},
    ),
    "a tf.function and a tensor if": (
        """
        @tf.function
        def fold(row):
            if row[0] > 0:
                row = -row
            return row
        def prepare(row, label):
            if label > 0:
                row = fold(row)
            return row, label
        model = small(keras.Input((4,)), layers.Lambda(lambda t: tf.keras.activations.relu(t)))
        model.fit(rows.map(prepare).map(lambda a, b: (a if b > 0 else -a, b)).batch(16, drop_remainder=True))
        """,
        {"xla": True},
    ),
    "a helper module, changed after its import": (
        """
        import gallery_helper
        gallery_helper.SCALE = 3.0
        model = small()
        model.fit(rows.map(gallery_helper.scaled).batch(16))
        """,
        {},
    ),
    "an array on disk": (
        """
        np.save("rows.npy", x)
        model = small()
        model.fit(np.load("rows.npy", mmap_mode="r")[64:], y[64:])
        """,
        {},
    ),
    "the user's own policy": (
        """
        keras.mixed_precision.set_global_policy("mixed_float16")
        model = small()
        keras.mixed_precision.set_global_policy("float32")
        model.fit(x, y)
        """,
        {"precision": "float32"},
    ),
    "a deep functional model, run eagerly": (
        """
        hidden = inputs = keras.Input((4,))
        for _ in range(250):
            hidden = layers.Identity()(hidden)
        model = keras.Model(inputs, layers.Dense(1)(hidden))
        model.compile("sgd", "mse", run_eagerly=True)
        model.fit(x[:16], y[:16])
        """,
        {},
    ),
}
