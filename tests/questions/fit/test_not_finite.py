"""A training that turns to NaN, and what comes after it."""

import keras
import numpy as np
import pytest

import workbench as wb

x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")


def linear(rate=0.01):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, name="out")])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


def test_the_last_finite_weights_are_kept_and_no_checkpoint_holds_others(tmp_path):
    spoil = keras.callbacks.LearningRateScheduler(
        lambda epoch, rate: rate if epoch < 2 else float("inf")
    )
    model, clean = linear(), linear()
    clean.set_weights(model.get_weights())
    clean.fit(x, x[:, 0], epochs=2, shuffle=False, verbose=0)
    with wb.Workbench(model, x, x[:, 0], shuffle=False, callbacks=[spoil]) as bench:
        with pytest.warns(
            RuntimeWarning,
            match=r"last finite, usable weights, from the end of epoch 2\. Run debug",
        ):
            history = bench.fit(epochs=9, checkpoint=tmp_path)
        assert (len(history.history["loss"]), bench.results[-1].diverged) == (3, True)
    for kept, expected in zip(model.get_weights(), clean.get_weights(), strict=True):
        np.testing.assert_allclose(kept, expected, rtol=1e-5, atol=1e-7)
    assert (float(model.optimizer.learning_rate), len(list(tmp_path.glob("*.npz")))) == (
        pytest.approx(0.01),
        2,
    )


def test_weights_that_explode_on_their_way_to_nan_are_not_kept():
    model = linear(1e9)
    before = model.get_weights()
    with (
        wb.Workbench(model, x, x[:, 0], batch_size=4) as bench,
        pytest.warns(RuntimeWarning, match="as it was"),
    ):
        bench.fit()
    np.testing.assert_equal(model.get_weights(), before)


def test_nan_in_the_first_step_leaves_a_scripts_model_as_it_was(take):
    bench = take("x[:] = np.nan; small().fit(x, y)")
    with pytest.warns(RuntimeWarning, match=r"The model is as it was\. Run debug"):
        bench.fit()
    assert all(np.isfinite(weight).all() for weight in bench.model.get_weights())


def test_compress_names_weights_that_are_not_finite():
    model = linear()
    model.layers[0].bias.assign([np.inf])
    with wb.Workbench(model, x, x[:, 0]) as bench:
        compression = bench.compress()
        assert bench.panel()._tabs["Ship"].actions.children == ()
    assert (compression.status, compression.looks_untrained) == ("failed", False)
    assert "not finite: `sequential" in compression.message
    assert "out/bias`" in compression.message
