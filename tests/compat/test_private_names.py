"""What compat/ assumes of how TensorFlow and Keras behave. After an upgrade, these fail by name."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from workbench.capture import pickling
from workbench.capture.building import build, to_stage
from workbench.compat import keras_private, tensorflow_private

pytestmark = pytest.mark.quick

numbers = tf.data.Dataset.range(8)
DATASETS = {
    "CacheDataset": lambda _: numbers.cache(),
    "CsvDatasetV2": lambda folder: tf.data.experimental.CsvDataset(
        str(folder / "rows.csv"), [0], header=True
    ),
    "_AssertCardinalityDataset": lambda _: numbers.apply(
        tf.data.experimental.assert_cardinality(8)
    ),
    "_BatchDataset": lambda _: numbers.batch(3, drop_remainder=True),
    "_ConcatenateDataset": lambda _: numbers.concatenate(numbers),
    "_DirectedInterleaveDataset": lambda _: tf.data.Dataset.sample_from_datasets(
        [numbers] * 2, seed=1
    ),
    "_FilterDataset": lambda _: numbers.filter(lambda v: v > 2),
    "_FlatMapDataset": lambda _: numbers.flat_map(tf.data.Dataset.range),
    "_GroupByWindowDataset": lambda _: numbers.group_by_window(
        lambda v: v % 2, lambda _, w: w.batch(2), 2
    ),
    "_IgnoreErrorsDataset": lambda _: numbers.ignore_errors(),
    "_InterleaveDataset": lambda _: numbers.interleave(tf.data.Dataset.range, 3, 2),
    "_PaddedBatchDataset": lambda _: numbers.map(tf.range).padded_batch(2, [9], np.int64(-1)),
    "_ParallelBatchDataset": lambda _: numbers.batch(2, num_parallel_calls=2, deterministic=True),
    "_ParallelInterleaveDataset": lambda _: numbers.interleave(
        tf.data.Dataset.range, 3, num_parallel_calls=2
    ),
    "_PrefetchDataset": lambda _: numbers.prefetch(2),
    "_RepeatDataset": lambda _: numbers.repeat(2),
    "_ScanDataset": lambda _: numbers.scan(np.int64(1), lambda a, b: (a + b, a)),
    "_ShardDataset": lambda _: numbers.shard(3, 1),
    "_ShuffleDataset": lambda _: numbers.shuffle(8, seed=3, reshuffle_each_iteration=False),
    "_SkipDataset": lambda _: numbers.skip(2),
    "_TakeDataset": lambda _: numbers.take(2),
    "_TakeWhileDataset": lambda _: numbers.take_while(lambda v: v < 3),
    "_UnbatchDataset": lambda _: numbers.batch(3).unbatch(),
    "_UniqueDataset": lambda _: numbers.repeat(2).unique(),
    "_ZipDataset": lambda _: tf.data.Dataset.zip({"a": numbers, "b": (numbers, numbers)}),
    "_RebatchDataset": lambda _: numbers.batch(4).rebatch(3),
    "_TensorDataset": lambda _: tf.data.Dataset.from_tensors({"a": [True, False], "b": "text"}),
    "TextLineDatasetV2": lambda folder: tf.data.TextLineDataset(str(folder / "rows.csv")),
}


def copied(value):
    return pickling.loads(pickling.Pickler(lambda _: True).dumps(value), [])


@pytest.mark.parametrize("name", DATASETS)
def test_tensorflow_dataset_class(name, tmp_path):
    (tmp_path / "rows.csv").write_text("n\n1\n2\n")
    dataset = DATASETS[name](tmp_path)
    assert type(dataset).__name__ == name
    stage = to_stage(dataset)
    assert "opaque" not in [part.kind for part in stage.walk()]
    assert str(list(build(copied(stage)).as_numpy_iterator())) == str(
        list(dataset.as_numpy_iterator())
    )


def test_tensorflow_snapshot_is_written_elsewhere(tmp_path):
    from workbench.capture.building import keep_files_in

    (tmp_path / "ours").mkdir()
    keep_files_in(tmp_path / "ours")
    assert len(list(copied(numbers.snapshot(str(tmp_path / "theirs"))))) == 8
    assert not (tmp_path / "theirs").exists()


def test_tensorflow_function_of_an_instance():
    class Doubler:
        @tf.function
        def double(self, value):
            return value * 2

    owner = Doubler()
    _, method = copied((owner, owner.double))
    assert method(tf.constant(2)) == 4


@pytest.mark.parametrize("name", sorted(keras_private._LEFTOVERS.keys() - {"_eval_epoch_iterator"}))
def test_keras_leftover(name):
    model = keras.Sequential([keras.layers.Identity()])
    model.compile("sgd", "mse")
    keras.callbacks.CallbackList(add_history=True, model=model)
    assert name in vars(model)


def test_a_copy_trains_exactly_as_the_original_does(tmp_path):
    x = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.5), keras.layers.Dense(4)])
    model.compile(keras.optimizers.AdamW(weight_decay=0.5), "mse")
    model.optimizer.exclude_from_weight_decay([model.layers[-1].bias])
    model.fit(x, x, validation_split=0.5, verbose=0)
    copy = copied(model)
    for each in (model, copy):
        each.train_on_batch(x, x)
    for ours, theirs in zip(copy.weights, model.weights, strict=True):
        assert ours is not theirs
        np.testing.assert_array_equal(ours, theirs)
    copy.save(tmp_path / "copy.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "copy.keras")(x), model(x))


def test_tensorflow_ending_an_iterator_frees_it():
    freed = []

    def counting():
        try:
            yield from range(9)
        finally:
            freed.append(True)

    iterator = iter(
        tf.data.Dataset.from_generator(counting, output_signature=tf.TensorSpec([], tf.int64))
    )
    next(iterator)
    assert not freed
    tensorflow_private.end_iterator(iterator)
    assert freed
