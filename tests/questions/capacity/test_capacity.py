import functools
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import workbench as wb
from tests import helpers
from tests.worker.applying import apply_knobs
from workbench.measure import scheduler
from workbench.measure.crowding import IN_ALTERNATE_BURSTS
from workbench.protocol.messages import Readback
from workbench.questions.capacity import run
from workbench.runner.process import Limits
from workbench.worker import recompute_choice as recompute

DEEP = """
    stack = [layers.ReLU(name=f"bend{i}") for i in range(24)]
    narrow = layers.Lambda(lambda a: a[:, :2])
    model = small(keras.Input((4,)), layers.Dense(65536), *stack, narrow, optimizer="adam")
    model.fit(x[:128], y[:128], batch_size=128)
"""


@pytest.fixture(autouse=True)
def few_turns(monkeypatch):
    monkeypatch.setattr(run, "_TURNS", 2)
    monkeypatch.setattr(run, "_OPTION_ROUNDS", 2)


def test_a_batch_that_does_not_fit_is_kept_by_other_means(take, monkeypatch):
    # The third way, bfloat16, takes many times as long on a CPU that lacks it.
    ways = run._Search._ways_to_keep_batch
    monkeypatch.setattr(run._Search, "_ways_to_keep_batch", lambda *given: ways(*given)[:2])
    capacity = take(DEEP).capacity("1100MB")
    assert (capacity.status, capacity.bursts[0].status, len(capacity.bursts) <= 6) == (
        "ok",
        "out_of_memory",
        True,
    )
    largest = next(
        burst for burst in capacity.bursts if burst.effective.batch_size == capacity.max_batch_size
    )
    assert (largest.status, 900e6 < largest.peak <= 1100e6) == ("ok", True), capacity

    known = capacity.footprint
    assert known.activations["bend3"] == 128 * 65536 * 4
    assert known.gradients == known.weights == pytest.approx(known.optimizer / 2, abs=16)
    assert capacity.breakdown.keys() >= {
        "weights",
        "gradients",
        "optimizer state",
        "activations",
        "runtime",
    }

    accumulating, recomputing = capacity.options
    assert accumulating.config.batch_size * accumulating.config.accumulate == 128
    assert (accumulating.status, recomputing.status, recomputing.effective.recompute) == (
        "ok",
        "ok",
        True,
    )
    assert recomputing.peak < 0.85 * capacity.reference.peak
    assert next(trial for trial in capacity.options if trial.config == capacity.config).speedup > 0


def test_without_room_the_ways_to_keep_a_batch_run_one_at_a_time(plain, monkeypatch):
    monkeypatch.setattr(run, "memory", types.SimpleNamespace(spare=lambda: 3 * 10**9))
    monkeypatch.setattr(scheduler, "_BURST_TURNS", 2)
    context = helpers.run_context(plain)
    search = run._Search(context, Limits(max_memory=2 * 10**9))
    search.fits = 8
    ways = search._ways_to_keep_batch(16)
    assert ways[1:] == [wb.Config(recompute=True), wb.Config(precision="mixed_bfloat16")]
    monkeypatch.setattr(search, "_ways_to_keep_batch", lambda _: ways[:1])
    with context.running():
        search.try_ways_to_keep_batch(types.SimpleNamespace(batch_size=16))
    assert search.reference.config == wb.Config(batch_size=8)
    assert search.best_config() == wb.Config(batch_size=4, accumulate=4)
    assert search.options[0].speedup > 0
    assert IN_ALTERNATE_BURSTS in context.warnings


def test_the_data_bounds_the_batch_and_a_hopeless_limit_says_so(plain, tmp_path):
    capacity = plain.capacity()
    assert [burst.effective.batch_size for burst in capacity.bursts] == [16, 256]
    assert (capacity.max_batch_size, capacity.bounded_by_data, capacity.config) == (
        256,
        True,
        wb.Config(),
    )
    capacity = plain.capacity("100MB")
    assert (capacity.status, capacity.max_batch_size, capacity.config) == (
        "out_of_memory",
        None,
        None,
    )
    assert "Not even a batch of 1 fits in 100 MB" in str(capacity)
    saved = wb.load(plain.save(tmp_path / "runs.json")).report(tmp_path / "saved.html")
    assert saved.read_text() == plain.report(tmp_path / "live.html").read_text()


OPTIMIZERS = {
    "clipped SGD": lambda: keras.optimizers.SGD(0.1, global_clipnorm=0.5),
    "AdamW": keras.optimizers.AdamW,
}


@functools.cache
def weights_after(optimizer, batch_size, accumulate=1, is_built=False):
    x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(8, "tanh"), layers.Dense(4)])
    model.compile(OPTIMIZERS[optimizer](), "mse")
    if is_built:
        model.optimizer.build(model.trainable_weights)
    apply_knobs(wb.Config(accumulate=accumulate), model)
    model.fit(x, x, batch_size=batch_size, epochs=2, shuffle=False, verbose=0)
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_accumulating_gives_the_update_of_one_large_batch(optimizer, is_built):
    large = weights_after(optimizer, 32)
    np.testing.assert_allclose(weights_after(optimizer, 8, 4, is_built), large, atol=1e-5)
    assert np.abs(weights_after(optimizer, 8) - large).max() > 1e-3


def block(width=8):
    return [layers.Dense(width, "tanh"), layers.BatchNormalization(), layers.Dropout(0.3)]


def residual():
    hidden = inputs = keras.Input((8,))
    for _ in range(6):
        branch = hidden
        for layer in block():
            branch = layer(branch)
        hidden = layers.Add()([hidden, branch])
    return keras.Model(inputs, hidden)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks = [keras.Sequential(block()) for _ in range(6)]

    def call(self, inputs, training=False):
        for part in self.blocks:
            inputs = part(inputs, training=training)
        return inputs


class Noise(layers.Layer):
    def call(self, inputs):
        return inputs * tf.random.uniform([8], seed=1)


MODELS = {
    "sequential": lambda: keras.Sequential(
        [keras.Input((8,)), *(layer for _ in range(6) for layer in block())]
    ),
    "residual": residual,
    "nested": lambda: keras.Sequential([keras.Input((8,)), residual(), layers.Dense(8)]),
    "subclassed": Subclassed,
    "random and regularized": lambda: keras.Sequential(
        [
            keras.Input((8,)),
            *block(),
            Noise(),
            layers.Dense(8, activity_regularizer="l2"),
            *block(),
            *block(),
            *block(),
        ]
    ),
}


@pytest.mark.parametrize("name", helpers.long_except(MODELS, "residual"))
def test_recomputing_gives_the_same_training(name, monkeypatch):
    monkeypatch.setattr(recompute, "_LEAST_SAVING", 1)
    data = tf.data.Dataset.from_tensor_slices(
        (np.random.default_rng(0).normal(size=(64, 8)).astype("float32"),) * 2
    ).batch(16)

    def variables_after(again):
        keras.utils.set_random_seed(0)
        model = MODELS[name]()
        model(tf.zeros([16, 8]))
        model.compile(keras.optimizers.SGD(0.1), "mse")
        if again:
            assert recompute.apply_recompute(model, data, readback := Readback()), readback.ignored
        model.fit(data, verbose=0, shuffle=False)
        return np.concatenate([np.ravel(variable.numpy()) for variable in model.weights])

    np.testing.assert_allclose(variables_after(True), variables_after(False), atol=1e-5)


def test_recompute_that_would_save_nothing_is_ignored(plain):
    trial = helpers.good_burst(plain, recompute=True, accumulate=4, precision="fp16", xla=True)
    assert (trial.effective.recompute, trial.effective.accumulate) == (False, 4)
    assert "would not fall measurably" in trial.ignored["recompute"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("data", "largest"),
    [(".batch(16, drop_remainder=True)", 256), (".repeat().batch(16), steps_per_epoch=4", 2**16)],
)
def test_no_batch_is_tried_that_the_data_cannot_fill(take, data, largest):
    capacity = take(f"small().fit(rows.map(lambda a, b: (a * 2, b)){data})").capacity()
    assert [burst.effective.batch_size for burst in capacity.bursts] == [16, largest]
    assert (capacity.max_batch_size, capacity.bounded_by_data) == (largest, True)
