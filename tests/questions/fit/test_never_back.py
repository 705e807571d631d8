"""A checkpoint never replaces weights that its training has not seen."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import workbench as wb
from tests.worker.strategies import models
from tests.worker.strategies.models import X, Y, assert_same_weights
from workbench.questions.fit.worker.lineage import Weights

REFUSED = "Resuming would replace them with those of its checkpoint from epoch"


def fresh():
    """With other weights each time, as after a restart of the kernel."""
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy")
    return model


def fit(model, folder, epochs=3, x=X, **options):
    with wb.Workbench(model, x, Y, **options) as bench:
        bench.fit(epochs=epochs, checkpoint=folder)
        return bench.results[-1]


def assert_refused(model, folder):
    weights, files = model.get_weights(), sorted(folder.iterdir())
    with pytest.raises(wb.WorkloadError, match=REFUSED):
        fit(model, folder, 5)
    assert_same_weights(model.get_weights(), weights, 0)
    assert sorted(folder.iterdir()) == files


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("checkpoints"), fresh()
    fit(model, folder)
    return folder, model.get_weights()


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "copy")


@pytest.mark.quick
def test_the_digest_of_weights_is_the_one_that_checkpoints_hold():
    model = fresh()
    model.set_weights([np.arange(6).reshape(6, 1) / 4, np.ones(1)])
    assert Weights.of(model).digest == "a869925bf5bbbba8"


def test_training_without_the_folder_is_not_undone_by_it(tmp_path):
    with wb.Workbench(model := fresh(), X, Y) as bench:
        bench.fit(epochs=3, checkpoint=tmp_path)
        bench.fit(epochs=4)
        weights = model.get_weights()
        with pytest.raises(wb.WorkloadError, match=f"{REFUSED} 3.*name another folder"):
            bench.fit(epochs=3, checkpoint=tmp_path)
    assert_same_weights(model.get_weights(), weights, 0)


def test_weights_that_were_loaded_are_kept_though_their_optimizer_is_new(folder):
    other, model = fresh(), fresh()
    other.fit(X, Y, verbose=0)
    model.set_weights(other.get_weights())
    assert_refused(model, folder)


def test_a_model_that_was_built_anew_resumes_and_other_data_is_named(folder, trained):
    model = fresh()
    with pytest.warns(RuntimeWarning, match="was trained on other data"):
        assert fit(model, folder, x=X + 1).resumed_at == (3, 0)
    assert_same_weights(model.get_weights(), trained[1], 0)


@pytest.mark.long
def test_the_users_own_fit_is_kept_also_behind_a_new_compile(tmp_path):
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1, use_bias=False)])
    model.compile("adam", "mse")
    fit(model, tmp_path)
    model.fit(X, Y, verbose=0)
    assert_refused(model, tmp_path)
    model.compile("adam", "mse")
    assert_refused(model, tmp_path)


@pytest.mark.long
def test_a_model_that_is_not_built_resumes(tmp_path):
    built, unbuilt = (keras.Sequential([keras.layers.Dense(1)]) for _ in range(2))
    built.build((None, 6))
    for model in (built, unbuilt):
        model.compile("adam", "mse")
    fit(built, tmp_path)
    assert fit(unbuilt, tmp_path, 4).resumed_at == (3, 0)


@pytest.mark.long
def test_the_trainings_own_weights_resume(folder, trained):
    (model := fresh()).set_weights(trained[1])
    assert fit(model, folder, 5).resumed_at == (3, 0)
    newest = max(folder.iterdir())
    newest.write_bytes(newest.read_bytes()[:100])
    with pytest.warns(RuntimeWarning, match="is damaged"):
        assert fit(model, folder, 5).resumed_at == (4, 0)


@pytest.mark.long
def test_weights_that_a_callback_restored_belong_to_the_training(tmp_path):
    best = keras.callbacks.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=True)
    fit(model := fresh(), tmp_path, callbacks=[best])
    assert fit(model, tmp_path, 4, callbacks=[best]).resumed_at == (3, 0)


@pytest.mark.long
def test_a_second_phase_resumes_after_its_first_was_run_again(tmp_path):
    def pretrained():
        (model := fresh()).fit(X, Y, verbose=0)
        return model

    fit(pretrained(), tmp_path)
    with pytest.warns(RuntimeWarning, match="less trained weights"):
        assert fit(pretrained(), tmp_path, 4).resumed_at == (3, 0)


def test_a_checkpoint_without_a_lineage_is_judged_by_its_updates(tmp_path):
    shutil.copy(Path(__file__).with_name("checkpoint-000001.npz"), tmp_path)
    model = models.model(keras.layers.Dropout(0.2, seed=1), optimizer=keras.optimizers.Adam(0.02))
    model.fit(X, Y, epochs=4, verbose=0)
    assert_refused(model, tmp_path)
