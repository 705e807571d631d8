import keras
import numpy as np
import pytest
from click.testing import CliRunner
from keras import layers

import workbench as wb
from tests import helpers
from workbench.cli import main
from workbench.measure.crowding import IN_ALTERNATE_BURSTS, Crowding
from workbench.questions.compress.worker import structured

FEW = ["tf_function", "litert_float32"]


def shipped(variant, folder):
    """Return the `predict` that the user is given."""
    names = {}
    exec(variant.code(variant.save(folder / variant.name)), names)
    return names["predict"]


def statuses(compression):
    return {variant.name: variant.status for variant in compression.variants}


@pytest.mark.filterwarnings("ignore:The model looks untrained")
def test_a_custom_operation_fails_its_rows_by_layer_and_the_others_stand(take):
    bench = take("""
        class Special(layers.Layer):
            def call(self, x):
                return tf.math.lgamma(tf.abs(x) + 1) + tf.math.bessel_i0e(x)
        small(keras.Input((4,)), Special(name="odd_one")).fit(x, y)
    """)
    found = bench.compress(variants=[*FEW, "litert_int4", "pruned_30"], fine_tune_steps=20)
    assert statuses(found) == {
        "tf_function": "ok",
        "litert_float32": "failed",
        "litert_int4": "failed",
        "pruned_30": "ok",
    }
    assert "the layer `odd_one`" in found["litert_int4"].message
    assert (found["pruned_30"].runtime, found["pruned_30"].sparsity) == (
        "tf_function",
        pytest.approx(0.3),
    )
    assert (found.metric, found["tf_function"].metric, found["tf_function"].agreement) == (
        None,
        None,
        1,
    )
    assert "only agreement is reported" in str(found)
    assert any("looks untrained" in warning for warning in found.warnings)


@pytest.mark.filterwarnings("ignore:The model looks untrained")
@pytest.mark.quick
def test_a_converter_that_aborts_costs_one_row(take):
    bench = take("""
        class Aborting(layers.Layer):
            def call(self, x):
                tf.lite.TFLiteConverter.from_saved_model = lambda *_: os.abort()
                return x
        small(keras.Input((4,)), Aborting()).fit(x, y)
    """)
    found = bench.compress(variants=FEW)
    assert statuses(found) == {"tf_function": "ok", "litert_float32": "failed"}
    assert "crashed" in found["litert_float32"].message


@pytest.mark.filterwarnings("ignore:The model looks untrained", "ignore:The workers did not fit")
def test_workers_that_do_not_fit_together_build_one_at_a_time(
    real_files, take, tmp_path, monkeypatch
):
    crowded = tmp_path / "crowded"
    bench = take("""
        class Hungry(layers.Layer):
            flag = sys.argv[1]
            def call(self, x):
                if os.path.exists(self.flag):
                    tf.saved_model.save = lambda *_, **__: bytearray(2**60)
                return x
        small(keras.Input((4,)), Hungry()).fit(x, y)
    """, args=[crowded])  # fmt: skip
    machine = bench._session.workload.machine
    if machine.cores < 2 or machine.gpus:
        pytest.skip("Here variants are always built one at a time.")
    crowded.touch()
    make_room = Crowding.make_room

    def end_the_crowding(crowding):
        make_room(crowding)
        crowded.unlink()

    monkeypatch.setattr(Crowding, "make_room", end_the_crowding)
    found = bench.compress(variants=FEW)
    assert statuses(found) == {"tf_function": "ok", "litert_float32": "ok"}
    assert IN_ALTERNATE_BURSTS in found.warnings


@pytest.mark.filterwarnings("ignore:The model looks untrained")
def test_recurrent_layers_several_inputs_and_a_metric_that_should_be_low(take, tmp_path):
    bench = take("""
        series, extra = keras.Input((4, 1), name="series"), keras.Input((4,), name="extra values")
        joined = layers.Concatenate()([layers.LSTM(8)(series), extra])
        model = keras.Model({"series": series, "extra values": extra}, layers.Dense(1)(joined))
        model.compile("adam", "mse", metrics=["mae"])
        inputs = {"series": x[..., None], "extra values": x}
        model.fit(inputs, y, validation_data=(inputs, y))
    """)
    found = bench.compress(variants=FEW)
    assert set(statuses(found).values()) == {"ok"}, found
    assert (found.metric, found.drop_is_relative, found["litert_float32"].agreement) == (
        "mae",
        True,
        1,
    )
    assert found["litert_float32"].metric == pytest.approx(found["tf_function"].metric, rel=1e-4)
    inputs = {"series": np.linspace(0, 1, 12).reshape(3, 4, 1), "extra_values": np.ones((3, 4))}
    in_tensorflow, in_litert = (shipped(found[name], tmp_path)(**inputs) for name in FEW)
    # Though its file takes one example at a time.
    np.testing.assert_allclose(in_litert, in_tensorflow, atol=1e-5)


@pytest.mark.filterwarnings("ignore:The model looks untrained")
def test_a_small_model_is_what_its_name_says_and_takes_the_users_float64(tmp_path):
    x = np.random.default_rng(0).normal(size=(64, 8))
    model = keras.Sequential(
        [keras.Input((8,)), layers.Dense(16, name="first"), layers.Dense(1, name="out")]
    )
    model.compile("adam", "mse")
    with wb.Workbench(model, x, x[:, 0]) as bench:
        found = bench.compress(0.9, variants=["xla", "litert_int8_dynamic"])
    assert (found["litert_int8_dynamic"].bits, found["litert_int8_dynamic"].float_layers) == (
        {"first": 8, "out": 8},
        [],
    )
    for variant in found.variants:
        np.testing.assert_allclose(shipped(variant, tmp_path)(x), model(x), atol=0.2)


@pytest.mark.filterwarnings("ignore:The model looks untrained")
@pytest.mark.long
def test_a_model_with_nothing_to_quantize_has_no_such_variant(take):
    bench = take("""
        model = keras.Sequential([keras.Input((4,)), layers.BatchNormalization()])
        model.compile("adam", "mse")
        model.fit(x, x)
    """)
    found = bench.compress(variants=["litert_float32", "litert_int8_dynamic", "litert_int4"])
    assert statuses(found) == {
        "litert_float32": "ok",
        "litert_int8_dynamic": "failed",
        "litert_int4": "failed",
    }
    assert "no layer of this model in int8" in found["litert_int8_dynamic"].message


def test_the_sensitive_layer_is_found_and_kept_wider():
    """One huge weight, on an input that is always zero, rounds the rest of its layer to zero."""
    draw = np.random.default_rng(0)
    x = draw.normal(size=(1000, 16)).astype("float32") * (np.arange(16) > 0)
    names = {"touchy": 16, "sturdy": 64, "out": 1}
    model = keras.Sequential(
        [
            keras.Input((16,)),
            *(layers.Dense(n, name=name, use_bias=False) for name, n in names.items()),
        ]
    )
    kernels = [draw.choice([-1.0, 1.0], kernel.shape) for kernel in model.get_weights()]
    kernels[0][0] = 16
    model.set_weights(kernels)
    model.compile(
        "sgd",
        keras.losses.BinaryCrossentropy(from_logits=True),
        metrics=[keras.metrics.BinaryAccuracy(threshold=0)],
    )
    y = (model.predict(x, verbose=0) > 0).astype("float32")
    with wb.Workbench(model, x, y, validation_data=(x, y)) as bench:
        found = bench.compress(0.05, variants=["litert_int4"])
    assert found["litert_int4"].drop > 0.2
    assert found["litert_int4_mixed"].bits == {"touchy": 8, "sturdy": 4, "out": 4}
    # Trained, though by no optimizer.
    assert (found.recommended.name, found.warnings) == ("litert_int4_mixed", [])


@pytest.mark.parametrize("name", helpers.long_except(["text", "table"], "table"))
def test_the_examples_convert(name, tmp_path):
    script = helpers.ROOT / "workbench" / "examples" / f"{name}.py"
    options = ["--variants", "litert_int8_dynamic", "--epochs", "1"]
    files = ["-o", tmp_path / "model.tflite", "--save", tmp_path / "runs.json"]
    words = ["compress", script, *options, *files, "--", helpers.ROOT / "data"]
    result = CliRunner().invoke(main, map(str, words))
    assert result.exit_code == 0, result.output
    (variant,) = wb.load(tmp_path / "runs.json").results[-1].variants
    assert variant.status == "ok", variant.message
    assert variant.metric > 0.8
    assert variant.agreement > 0.98
    assert (tmp_path / "model.tflite").stat().st_size == variant.size


@pytest.mark.filterwarnings("ignore:The model looks untrained")
def test_a_model_from_a_function_with_two_outputs_is_the_same_in_every_worker():
    def build_model():
        given = keras.Input((4,))
        hidden = layers.Dense(16, "relu")(layers.Rescaling(2.0)(given)) * 0.5
        model = keras.Model(
            given, {"kind": layers.Dense(3, "softmax")(hidden), "size": layers.Dense(1)(hidden)}
        )
        model.compile("adam", {"kind": "sparse_categorical_crossentropy", "size": "mse"})
        return model

    def build_data():
        x = np.random.default_rng(0).normal(size=(200, 4))
        return {"x": x, "y": {"kind": x[:, :3].argmax(1), "size": x[:, 3]}, "validation_split": 0.5}

    with wb.Workbench.from_functions(build_model, build_data) as bench:
        found = bench.compress(variants=FEW)
    assert (found.metric, found.examples, [variant.agreement for variant in found.variants]) == (
        "loss",
        100,
        [1, 1],
    )


def branching():
    image = keras.Input((8, 8, 3))
    stem = layers.BatchNormalization()(layers.Conv2D(16, 3, padding="same", name="stem")(image))
    inner = layers.DepthwiseConv2D(3, padding="same")(
        layers.Conv2D(8, 1, activation="relu", name="inner")(stem)
    )
    summed = layers.Add()([stem, layers.Conv2D(16, 1, name="back")(inner)])
    both = layers.Concatenate()(
        [layers.Flatten()(layers.MaxPooling2D()(summed)), layers.GlobalAveragePooling2D()(inner)]
    )
    head = keras.Sequential(
        [keras.Input((12,)), layers.Dense(10, name="nested"), layers.Dense(9, name="last")]
    )
    return keras.Model(
        image, head(layers.LayerNormalization()(layers.Dense(12, name="normalized")(both)))
    )


@pytest.mark.quick
def test_removing_channels_that_do_nothing_changes_no_output():
    """Through a residual sum, a depthwise convolution, Flatten, Concatenate and a nested model."""
    model, draw = branching(), np.random.default_rng(0)
    named = {layer.name: layer for layer in (*model.layers, *model.layers[-1].layers)}
    for name in ("stem", "inner", "back", "nested"):
        kernel, bias = named[name].get_weights()
        kernel[..., 1::2] = 0
        named[name].set_weights([kernel, bias])
    narrow, images = structured.narrowed(model, 0.5), draw.normal(size=(5, 8, 8, 3))
    np.testing.assert_allclose(narrow(images), model(images), atol=1e-4)
    widths = {
        layer.name: layer.kernel.shape[-1]
        for layer in (*narrow.layers, *narrow.layers[-1].layers)
        if layer.name in {"stem", "inner", "back", "nested", "normalized", "last"}
    }
    assert widths == {"stem": 8, "inner": 4, "back": 8, "normalized": 12, "nested": 5, "last": 9}
    assert structured.narrowed(keras.Sequential([keras.Input((4,)), layers.Dense(9)]), 0.5) is None


@pytest.mark.quick
def test_bad_arguments(plain):
    for options, words in [
        ({"tolerance": 1}, '"1%"'),
        ({"max_size": 200}, "with its unit"),
        ({"max_latency": "soon"}, "seconds"),
        ({"sparsity": 80}, "below 1"),
        ({"variants": ["litert_int5"]}, "Did you mean 'litert_int4'"),
        ({"variants": []}, "empty"),
    ]:
        with pytest.raises(ValueError, match=words):
            plain.compress(**options)
    assert helpers.live_workers() == []
