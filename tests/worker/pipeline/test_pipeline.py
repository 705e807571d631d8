"""Rewritten pipelines, in this process."""

import random

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.worker.applying import apply_knobs
from workbench.capture import pickling
from workbench.capture.building import build, to_stage

pytestmark = pytest.mark.quick

Dataset = tf.data.Dataset
BEFORE_BATCH = {
    "map": lambda d: d.map(lambda v: v * 3),
    "parallel map": lambda d: d.map(lambda v: v + 1, num_parallel_calls=2),
    "python map": lambda d: d.map(
        lambda v: tf.ensure_shape(tf.numpy_function(np.negative, [v], tf.int64), [])
    ),
    "filter": lambda d: d.filter(lambda v: v % 5 != 0),
    "take": lambda d: d.take(41),
    "skip": lambda d: d.skip(3),
    "repeat": lambda d: d.repeat(2),
    "cache": lambda d: d.cache(),
    "prefetch": lambda d: d.prefetch(3),
    "flat_map": lambda d: d.flat_map(lambda v: Dataset.from_tensors(v).repeat(2)),
    "inner batch": lambda d: d.batch(2).map(tf.reduce_sum),
    "zip": lambda d: Dataset.zip(d, Dataset.range(1000)).map(tf.add),
    "scan": lambda d: d.scan(np.int64(0), lambda total, v: (total + v, total + v)),
}
AFTER_BATCH = {
    "map": lambda d: d.map(lambda v: v - 7),
    "prefetch": lambda d: d.prefetch(1),
    "cache": lambda d: d.cache(),
    "take": lambda d: d.take(5),
    "skip": lambda d: d.skip(1),
}


def rewritten(dataset, **knobs):
    """Through the same journey as to a worker."""
    stage = pickling.loads(pickling.Pickler(lambda _: True).dumps(to_stage(dataset)), [])
    target = apply_knobs(wb.Config(**knobs), x=stage)
    return target.pipeline, target.readback


def examples(dataset):
    return [value for batch in dataset.as_numpy_iterator() for value in batch.tolist()]


def optional(*values):
    return st.sampled_from([None, *values])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    before=st.lists(st.sampled_from(sorted(BEFORE_BATCH)), max_size=4),
    shuffle_at=optional(0, 1, 4),
    after=st.lists(st.sampled_from(sorted(AFTER_BATCH)), max_size=3),
    knobs=st.fixed_dictionaries(
        {
            "batch_size": optional(1, 3, 16),
            "prefetch": optional(0, 2, "auto"),
            "parallel_map": optional(1, 4, "auto"),
            "cache": optional(False, True),
        }
    ),
)
def test_any_pipeline_yields_the_same_examples_under_any_knobs(before, shuffle_at, after, knobs):
    stages = [BEFORE_BATCH[name] for name in before]
    if shuffle_at is not None:
        stages.insert(shuffle_at, lambda d: d.shuffle(20, seed=1, reshuffle_each_iteration=False))
    dataset = Dataset.range(60)
    for stage in [*stages, lambda d: d.batch(4), *(AFTER_BATCH[name] for name in after)]:
        dataset = stage(dataset)
    changed = build(rewritten(dataset, **knobs)[0])
    expected = examples(dataset)
    for _epoch in range(2):
        if shuffle_at is not None and knobs["cache"] and "filter" in before:
            # Behind a filter the shuffle draws another order, and a later cut then keeps other
            # examples.
            if not {"take", "skip", "scan", "zip", "inner batch"} & {*before, *after}:
                assert sorted(examples(changed)) == sorted(expected)
        else:
            assert examples(changed) == expected
    sizes = [len(batch) for batch in changed]
    assert set(sizes[:-1]) <= {knobs["batch_size"] or 4}


def decode(value):
    return tf.cast(value, tf.float32)


def in_python(function):
    return lambda value: tf.ensure_shape(tf.numpy_function(function, [value], tf.float32), [])


def own_generator(value):
    return np.float32(value + np.random.default_rng().random())


def rarely(value):
    return np.float32(value + (random.random() < 0.05) * 0.5)


@pytest.mark.parametrize(
    "augment",
    [lambda value: value + tf.random.uniform([]), in_python(own_generator), in_python(rarely)],
)
def test_a_cache_freezes_neither_augmentation_nor_order(augment):
    stage, _ = rewritten(
        Dataset.range(300).shuffle(300).map(decode).map(augment).batch(10), cache=True
    )
    assert [part.kind for part in stage.chain()] == [
        "range",
        "map",
        "cache",
        "shuffle",
        "map",
        "batch",
    ]
    first, second = examples(build(stage)), examples(build(stage))
    assert np.floor(first).tolist() != np.floor(second).tolist()
    assert sorted(first) != sorted(second)


endless = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)


def shuffled_rows():
    yield from np.random.default_rng().permutation(50)


@pytest.mark.parametrize(
    ("dataset", "reason"),
    [
        (lambda: Dataset.range(9).map(lambda v: tf.random.uniform([])).batch(3), "is random"),
        (lambda: Dataset.range(9).shuffle(9).batch(3).map(decode), "freeze the shuffle"),
        (
            lambda: Dataset.from_generator(shuffled_rows, tf.int64, []).batch(3),
            "generator `shuffled_rows` is random",
        ),
        (
            lambda: (
                Dataset.range(3)
                .flat_map(lambda v: Dataset.from_tensors(v).repeat())
                .apply(endless)
                .map(decode)
            ),
            "never ends",
        ),
    ],
)
def test_where_no_cache_is_safe_it_says_why(dataset, reason):
    stage, readback = rewritten(dataset(), cache=True)
    assert reason in readback.ignored["cache"]
    assert "cache" not in [part.kind for part in stage.walk()]


def test_a_stage_that_is_not_understood_passes_through():
    dataset = (
        Dataset.from_tensor_slices([[1, 2], [3, 4]])
        .sparse_batch(1, [2])
        .map(tf.sparse.to_dense)
        .batch(1)
    )
    stage, _ = rewritten(dataset, batch_size=2)
    assert stage.chain()[0].kind == "opaque"
    assert [batch.tolist() for batch in build(stage).as_numpy_iterator()] == [[[[1, 2]], [[3, 4]]]]


def test_options_and_seeds_travel():
    options = tf.data.Options()
    options.threading.private_threadpool_size = 3
    dataset = Dataset.random(seed=4).take(6).shuffle(6, seed=0).with_options(options).batch(2)
    copy = build(rewritten(dataset)[0])
    assert copy.options().threading.private_threadpool_size == 3
    assert examples(copy) == examples(dataset)
