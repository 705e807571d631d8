"""One whole table on a small convolutional model, and its files without this package."""

import dataclasses
import gzip
import sys
import zipfile
from unittest import mock

import keras
import numpy as np
import pytest

import workbench as wb
from tests import helpers
from workbench.questions.compress import latency, run
from workbench.questions.compress.options import variant_names
from workbench.questions.compress.view import title

FOLDER = helpers.ROOT / "data" / "fashion-mnist"
PIXELS = np.frombuffer(
    gzip.decompress((FOLDER / "t10k-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
)
LABELS = np.frombuffer(
    gzip.decompress((FOLDER / "t10k-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8
)
X = PIXELS.reshape(-1, 28, 28, 1)[:2500, ::2, ::2].astype("float32") / 255
TRAINING, VALIDATION = (X[:2000], LABELS[:2000]), (X[2000:], LABELS[2000:2500])


@pytest.fixture(scope="module")
def made():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    convolutions = [
        layers.Conv2D(8, 3, activation="relu", name="first"),
        layers.Conv2D(16, 3, 2, activation="relu", name="second"),
    ]
    dense = [
        layers.Flatten(),
        layers.Dense(96, "relu", name="hidden"),
        layers.Dense(10, "softmax", name="out"),
    ]
    model = keras.Sequential([keras.Input((14, 14, 1)), *convolutions, *dense])
    model.compile(
        keras.optimizers.Adam(0.004), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    with wb.Workbench(model, *TRAINING, validation_data=VALIDATION) as bench:
        # After the snapshot: compress must take the live weights.
        model.fit(*TRAINING, epochs=3, verbose=0)
        weights = model.get_weights()
        snapshot = bench._session.snapshot
        # Three turns of every variant are the fewest that give intervals.
        with mock.patch.object(run, "ROUNDS", 3), mock.patch.object(latency, "_SLOW_EVERY", 1):
            compression = bench.compress(0.03, fine_tune_steps=120)
        assert compression.snapshot != bench._session.snapshot == snapshot  # bursts keep theirs
    assert all(np.array_equal(*pair) for pair in zip(weights, model.get_weights(), strict=True))
    return compression, model, bench


def test_every_variant_has_every_number(made):
    compression, model, _ = made
    assert not [warning for warning in compression.warnings if "untrained" in warning]
    names = [
        variant.name for variant in compression.variants if not variant.name.endswith("_mixed")
    ]
    assert names == variant_names({"pruned_50": 0.5, "pruned_80": 0.8})
    accuracy = model.evaluate(*VALIDATION, verbose=0)[1]
    for variant in map(compression.__getitem__, names):
        assert variant.status == "ok", (variant.name, variant.message)
        assert variant.latency_interval[0] < variant.latency <= variant.latency_p95
        assert variant.throughput_interval[0] < variant.throughput
        assert variant.memory >= 0
        assert variant.metric > accuracy - 0.1
        assert variant.drop == pytest.approx(accuracy - variant.metric, abs=1e-5)
        binomial = 1.96 * (variant.metric * (1 - variant.metric) / 500) ** 0.5
        assert variant.metric_interval[1] - variant.metric == pytest.approx(binomial, rel=0.5)
    for name in ("keras_predict", "keras_call", "tf_function", "xla", "litert_float32"):
        assert (compression[name].metric, compression[name].agreement) == (
            pytest.approx(accuracy, abs=0.003),
            pytest.approx(1, abs=0.003),
        )
    assert 0.7 < compression["pruned_80"].agreement < 1


def test_sizes_and_widths(made):
    compression, model, _ = made
    whole, raw = compression["litert_float32"], 4 * model.count_params()
    # No optimizer.
    assert all(
        raw < compression[name].size < 1.5 * raw for name in ("keras_predict", "tf_function")
    )
    for name, bits in (("float16", 16), ("int8_full", 8), ("int4", 4)):
        variant = compression[f"litert_{name}"]
        assert (set(variant.bits.values()), len(variant.bits), variant.float_layers) == (
            {bits},
            4,
            [],
        )
        assert variant.size < whole.size * bits / 32 + 8000
    # The converter spares small ones.
    assert compression["litert_int8_dynamic"].float_layers == ["first", "out"]
    assert compression["pruned_80"].compressed_size < 0.4 * whole.compressed_size
    assert (
        compression["pruned_80_int8"].compressed_size
        < compression["litert_int8_dynamic"].compressed_size
    )
    assert compression["pruned_structured"].size < 0.35 * whole.size


def test_masks_hold_and_units_are_really_gone(made, tmp_path):
    compression, _, _ = made
    for name, sparsity in (("pruned_50", 0.5), ("pruned_80", 0.8)):
        loaded = keras.saving.load_model(compression[name].save(tmp_path / f"{name}.keras"))
        kernels = np.concatenate(
            [weight.ravel() for weight in loaded.get_weights() if weight.ndim > 1]
        )
        assert (
            np.mean(kernels == 0)
            == pytest.approx(sparsity, abs=0.001)
            == compression[name].sparsity
        )
    path = compression["pruned_structured"].save(tmp_path / "narrow.keras")
    assert [weight.shape[-1] for weight in keras.saving.load_model(path).get_weights()[::2]] in (
        [4, 8, 48, 10],
        [4, 6, 34, 10],
    )
    assert b"optimizer" not in zipfile.ZipFile(path).read("config.json")


def test_the_lines_shown_give_the_reported_metric_without_this_package(made, tmp_path, capsys):
    compression, _, _ = made  # its Workbench is closed
    images, labels = VALIDATION
    ours = [module for module in sys.modules if module.partition(".")[0] == "workbench"]
    for name in ("litert_int4", "litert_int8_full", "pruned_structured", "keras_predict", "xla"):
        assert compression[name].save(tmp_path / name).exists()
        defined = {}
        with pytest.MonkeyPatch.context() as patch:
            for module in ours:  # importing any of them now fails
                patch.setitem(sys.modules, module, None)
            exec(capsys.readouterr().out, defined)
            accuracy = np.mean(np.argmax(defined["predict"](images), -1) == labels)
        assert accuracy == pytest.approx(compression[name].metric, abs=0.0021), name
    with pytest.raises(ValueError, match=r"saved as a \.tflite file"):
        compression["litert_int4"].save(tmp_path / "model.keras")
    with pytest.raises(FileExistsError):
        compression["xla"].save(tmp_path)


def test_the_recommendation_keeps_to_its_limits(made):
    compression, _, _ = made
    best = compression.recommended
    assert best.drop <= 0.03 + 1e-6
    assert best.latency <= 1.1 * min(
        v.latency for v in compression.variants if v.status == "ok" and v.drop <= 0.03
    )
    assert f"Ship “{title(best.name)}”" in str(compression)
    assert compression.recommend(0.2, max_size="30kB").size <= 30_000
    assert compression.recommend(max_latency=1e-9) is None


def test_magnitude_pruning_is_not_said_to_remove_weights(made):
    compression, _, _ = made
    slower = dataclasses.replace(compression["pruned_80"], against_unchanged="slower")
    assert "though it has fewer non-zero weights." in " ".join(str(slower).split())


def test_results_file_report_and_table(made, tmp_path):
    compression, _, bench = made
    (loaded,) = wb.load(bench.save(tmp_path / "runs.json")).results
    assert (loaded, loaded.recommended) == (compression, compression.recommended)
    with pytest.raises(ValueError, match="holds numbers, not models"):
        loaded["xla"].save(tmp_path / "model")
    assert "litert_int4" in bench.report(tmp_path / "report.html").read_text()
    assert compression.to_frame()["recommended"].sum() == 1
    variant = compression["litert_int4"]
    assert "litert_int4" in str(variant) + variant._repr_html_()
    assert (len(variant.to_frame()), len(variant.plot().axes)) == (1, 2)
