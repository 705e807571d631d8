"""`fit`: the user's objects, checkpoints, and processes that are killed."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest

import workbench as wb
from tests import helpers
from tests.worker.strategies import models
from tests.worker.strategies.models import X, Y, assert_same_weights

SYNCHRONOUS = wb.Config(strategy="multi_worker")


def noisy():
    return models.model(keras.layers.Dropout(0.2, seed=1), optimizer=keras.optimizers.Adam(0.02))


class Killer(keras.callbacks.Callback):
    """Kills each victim once, at its epoch and batch: a task, or the chief within a save."""

    def __init__(self, folder, victims):
        super().__init__()
        self.folder, self.victims = folder, victims

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        victim = self.victims.get((self.epoch, batch))
        if victim is None or (marker := self.folder / f"{victim}-{batch}").exists():
            return
        marker.touch()
        if victim == "saving":
            os.fsync = lambda file: (os.truncate(file, 100), os.kill(os.getpid(), signal.SIGKILL))
        else:
            pids = sorted(child.pid for child in psutil.Process().children())
            os.kill(
                os.getpid() if victim == "chief" else pids[-1 if victim == "last" else 0],
                signal.SIGKILL,
            )


def run(config=None, epochs=3, model=None, data=None, **options):
    model = model or noisy()
    with wb.Workbench(model, data or models.shuffled()) as bench:
        return bench.fit(config, epochs, **options).history, model, bench.results[-1]


@pytest.mark.filterwarnings("ignore:.*It resumed from the last checkpoint")
def test_killed_workers_and_a_killed_save_change_nothing(tmp_path):
    expected, undisturbed, _ = run(SYNCHRONOUS)
    killer = Killer(tmp_path, {(1, 2): "last", (1, 3): "saving", (2, 4): "chief"})
    history, model, training = run(
        SYNCHRONOUS, checkpoint=tmp_path / "kept", checkpoint_every=2, callbacks=[killer]
    )
    assert (training.restarts, training.resumed_at) == (3, (2, 4))
    assert int(model.optimizer.iterations) == 18
    assert_same_weights(model.get_weights(), undisturbed.get_weights(), 0)
    assert history["loss"] == pytest.approx(expected["loss"], abs=1e-6)
    assert training.checkpoints.size == max(tmp_path.glob("kept/*")).stat().st_size
    assert len(list(tmp_path.glob("kept/*"))) == 3
    assert "checkpoint of" in str(training) or "checkpoints of" in str(training)


@pytest.mark.filterwarnings("ignore:.*It resumed from the last checkpoint")
@pytest.mark.long
def test_a_killed_parameter_server_and_its_worker_lose_no_update(tmp_path):
    killer = Killer(tmp_path, {(1, 2): "last", (2, 2): "first"})
    options = {"checkpoint": tmp_path / "kept", "checkpoint_every": 2, "callbacks": [killer]}
    history, model, training = run(wb.Config(strategy="parameter_server"), **options)
    assert (training.restarts, int(model.optimizer.iterations), len(history["loss"])) == (2, 18, 3)
    assert any("lost the parameter server" in warning for warning in training.warnings), (
        training.warnings
    )


@pytest.mark.long
def test_the_whole_job_is_killed_and_the_same_command_resumes(tmp_path):
    script = helpers.script(tmp_path, """
        keras.utils.set_random_seed(1)
        def end_everything(batch, logs):
            import psutil
            if batch == 9 and not os.path.exists("killed"):
                open("killed", "w").close()
                psutil.Process().parent().parent().kill()
                time.sleep(60)
        model = small(keras.Input((4,)), layers.Dropout(0.1), optimizer="adam")
        ending = keras.callbacks.LambdaCallback(on_train_batch_end=end_everything)
        model.fit(x, y, batch_size=16, epochs=2, callbacks=[ending])
    """)  # fmt: skip
    command = [
        sys.executable,
        "-m",
        "workbench",
        "fit",
        script,
        "--checkpoint",
        "kept",
        "--checkpoint-every",
        "4",
    ]
    assert subprocess.run(command, cwd=tmp_path, check=False).returncode == -signal.SIGKILL
    assert not (tmp_path / "model.keras").exists()
    done = subprocess.run(
        [*command, "--save", "runs.json"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert (done.returncode, "Epoch 2/2" in done.stdout) == (0, True), done.stderr
    assert wb.load(tmp_path / "runs.json").results[0].resumed_at == (0, 8)
    with wb.Workbench.from_script(script) as bench:
        bench.fit(callbacks=[])
        assert_same_weights(
            keras.saving.load_model(tmp_path / "model.keras").get_weights(),
            bench.model.get_weights(),
            0,
        )


def test_without_a_checkpoint_a_loss_is_an_error_and_the_model_stays(tmp_path):
    model = noisy()
    with pytest.raises(
        wb.WorkloadError, match=r"lost the worker at 127\.0\.0\.1.*With a checkpoint folder"
    ):
        run(SYNCHRONOUS, model=model, callbacks=[Killer(tmp_path, {(0, 1): "last"})])
    assert_same_weights(model.get_weights(), noisy().get_weights(), 0)


def test_damaged_foreign_and_finished_checkpoints(tmp_path):
    expected, whole, _ = run(checkpoint=tmp_path)
    newest = max(tmp_path.iterdir())
    content = bytearray(newest.read_bytes())
    content[content.index(whole.get_weights()[0].tobytes()) + 5] ^= 1
    newest.write_bytes(content)
    with pytest.warns(RuntimeWarning, match=f"{newest.name} is damaged"):
        history, model, training = run(checkpoint=tmp_path)
    assert (history, training.resumed_at, newest.read_bytes()) == (expected, (2, 0), content)
    assert_same_weights(model.get_weights(), whole.get_weights(), 0)

    before = sorted(tmp_path.iterdir())
    with pytest.raises(wb.WorkloadError, match="from another model"):
        run(model=models.model(keras.layers.Dense(3)), checkpoint=tmp_path)
    with pytest.raises(wb.WorkloadError, match="another optimizer"):
        run(wb.Config(optimizer="sgd"), checkpoint=tmp_path)
    for path in before:
        path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(wb.WorkloadError, match="Every checkpoint"):
        run(checkpoint=tmp_path)
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.quick
def test_a_checkpoint_of_format_version_1_opens(tmp_path):
    shutil.copy(Path(__file__).with_name("checkpoint-000001.npz"), tmp_path)
    history, model, training = run(epochs=2, checkpoint=tmp_path)
    assert (training.resumed_at, len(history["loss"])) == ((1, 0), 2)
    assert int(model.optimizer.iterations) == 12


def test_callbacks_act_on_every_worker_and_their_state_comes_back(tmp_path, capsys):
    model = models.model()

    class Counting(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.norms = []

        def on_epoch_end(self, epoch, logs=None):
            # By its own name, not self.model.
            self.norms.append(float(np.linalg.norm(model.get_weights()[0])))
            print("said by a callback")

    def callbacks():
        halving = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
        stopping = keras.callbacks.EarlyStopping(
            "val_loss", min_delta=10, patience=2, restore_best_weights=True
        )
        return [halving, stopping, keras.callbacks.CSVLogger(tmp_path / "log.csv")]

    plain, counting, own = models.model(), Counting(), callbacks()
    expected = plain.fit(
        models.in_order(), validation_data=(X, Y), epochs=9, verbose=0, callbacks=callbacks()
    )
    (tmp_path / "log.csv").unlink()
    with wb.Workbench(
        model, models.in_order(), validation_data=(X, Y), epochs=9, callbacks=[*own, counting]
    ) as bench:
        before = bench._session.snapshot
        history = bench.fit(SYNCHRONOUS)
        assert (bench.model is model, bench._session.snapshot != before) == (True, True)
    assert history.epoch == expected.epoch == [0, 1, 2]
    assert_same_weights(model.get_weights(), plain.get_weights())
    assert (own[1].stopped_epoch, len(set(counting.norms))) == (2, 3)
    assert float(model.optimizer.learning_rate) == pytest.approx(0.3 / 8)
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 4
    assert capsys.readouterr().out.count("said by a callback") == 3


def test_it_starts_from_the_live_model_and_a_second_fit_goes_on():
    ours, plain = models.model(), models.model()
    with wb.Workbench(
        ours, X, Y, batch_size=10, shuffle=False, validation_split=0.2, validation_freq=2
    ) as bench:
        for model in (ours, plain):
            model.set_weights([weight * 0.5 for weight in model.get_weights()])
        bench.fit(epochs=1)
        history = bench.fit(epochs=2).history
    expected = plain.fit(
        X, Y, batch_size=10, shuffle=False, validation_split=0.2, epochs=3, verbose=0
    ).history
    assert_same_weights(ours.get_weights(), plain.get_weights())
    assert history["val_loss"] == pytest.approx(expected["val_loss"][-1:], abs=1e-5)


def test_functions_an_unbuilt_model_and_steps_per_epoch():
    def build_model():
        start = keras.initializers.Constant(0.1)
        model = keras.Sequential([keras.layers.Dense(1, kernel_initializer=start)])
        model.compile("adam", "mse")
        return model

    def build_data():
        return {"x": models.rows().repeat().batch(8), "steps_per_epoch": 5}

    plain = build_model()
    for _ in range(2):
        plain.fit(**build_data(), epochs=2, verbose=0)
    with wb.Workbench.from_functions(build_model, build_data) as bench:
        for _ in range(2):
            bench.fit(epochs=2)
        assert_same_weights(bench.model.get_weights(), plain.get_weights())
    with pytest.raises(wb.WorkloadError, match="steps_per_epoch"):
        run(data=models.rows().repeat().batch(8))


def test_an_interrupt_keeps_what_was_learnt(tmp_path):
    kernel = os.getpid()
    interrupt = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: epoch == 3 and os.kill(kernel, signal.SIGINT)
    )
    history, model, training = run(epochs=10**6, callbacks=[interrupt], checkpoint=tmp_path)
    assert (training.status, len(history["loss"]) > 3) == ("cancelled", True)
    assert int(model.optimizer.iterations) >= 6 * len(history["loss"])
    assert training.plot().axes
