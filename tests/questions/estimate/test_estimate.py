"""Sleeps give each part a lower bound. benchmarks/whole_jobs.py measures the accuracy."""

import pytest

import workbench as wb
from tests import helpers

CALLBACKS = """
    class Slow(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            time.sleep(0.02)
    class Mine(keras.callbacks.CSVLogger):
        def on_epoch_end(self, epoch, logs=None):
            open("sent", "w").close()
            super().on_epoch_end(epoch, logs)
    callbacks = [
        keras.callbacks.ModelCheckpoint("kept/{epoch}-{val_loss:.2f}.keras", save_best_only=True),
        keras.callbacks.CSVLogger("log.csv"),
        keras.callbacks.TensorBoard("board"),
        keras.callbacks.BackupAndRestore("backup", save_freq=4),
        keras.callbacks.EarlyStopping(),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: None),
        Slow(),
        Mine("mine.csv"),
    ]
    small().fit(x, y, batch_size=16, epochs=10, validation_split=0.25, callbacks=callbacks)
"""
WAITING = """
    def wait(a, b):
        slow = tf.numpy_function(lambda a: time.sleep(0.02) or a, [a], tf.float32)
        return tf.ensure_shape(slow, [None, 4]), b
    def slowly(data):
        return data.map(wait, synchronous=True)
"""


def test_callbacks_of_keras_write_nothing_and_the_users_run_only_if_asked(
    real_files, take, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text("yesterday")
    bench = take(CALLBACKS)
    without = bench.estimate()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.csv", "train.py"]
    assert without.left_out == ["LambdaCallback", "Slow", "Mine"]
    assert list(without.parts) == ["startup", "training", "validation", "callbacks"]
    assert without.interval[0] < without.total == pytest.approx(sum(without.parts.values()))
    assert all(
        words in str(without)
        for words in ("at most about", "upper bound", "callbacks=True", "ModelCheckpoint")
    )

    whole = bench.estimate(callbacks=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.csv", "sent", "train.py"]
    assert (whole.left_out, (tmp_path / "log.csv").read_text()) == ([], "yesterday")
    assert {part.name: part.seconds for part in whole.job.by_callback}["Slow"] > 10 * 12 * 0.02
    assert wb.load(bench.save("runs.json")).results == [without, whole]


@pytest.mark.parametrize(
    ("arguments", "batches"),
    helpers.long_except(
        [
            (
                (
                    "validation_data=slowly(rows.repeat(2).batch(4)), validation_freq=3,"
                    " initial_epoch=2"
                ),
                3 * 128,
            ),
            ("validation_data=slowly(rows.repeat().batch(4)), validation_steps=50", 10 * 50),
            ("validation_data=slowly(rows.batch(2)).cache()", 128),
        ],
        0,
    ),
)
def test_a_long_validation_is_scaled_up_from_its_start(take, arguments, batches):
    found = take(
        f"{WAITING}\n    small().fit(rows.batch(16), epochs=10, verbose=0, {arguments})"
    ).estimate()
    assert 0.9 * 0.02 * batches < found.parts["validation"] < 3 * 0.02 * batches


@pytest.mark.long
def test_the_epoch_that_fills_a_cache_stands_apart(take):
    found = take(f"{WAITING}\n    small().fit(slowly(rows.batch(4)).cache(), epochs=3)").estimate(
        epochs=50
    )
    assert (found.job.epochs, found.job.first_epoch > found.parts["startup"] + 64 * 0.015) == (
        50,
        True,
    )
    assert "The first epoch takes" in str(found)


@pytest.mark.parametrize(
    ("call", "said"),
    helpers.long_except(
        [
            ("rows.repeat().batch(16)", "steps_per_epoch"),
            (
                "rows.batch(16), validation_data=(x[:, :2], y)",
                "The validation or a callback failed",
            ),
        ],
        0,
    ),
)
def test_what_cannot_be_estimated_says_why_and_costs_no_verdict(take, call, said):
    bench = take(f"small().fit({call}, epochs=3)")
    found, baseline = bench.estimate(), bench.compare(effort=helpers.QUICK).baseline
    assert (found.status, found.total, said in found.message) == ("failed", None, True)
    assert (baseline.status, baseline.job_seconds) == ("ok", None)


def test_every_trial_has_the_jobs_time_after_its_verdict(take):
    bench, seen = take("small().fit(x, y, epochs=100_000, validation_split=0.25)"), []
    task = wb.bench.compare_task(
        bench._session.workload, [wb.Config(batch_size=192)], helpers.QUICK
    )
    comparison = bench._session.run(task, lambda progress: seen.append(progress.so_far().trials[0]))
    (trial,) = comparison.trials
    assert any(earlier.status == "ok" and earlier.job_seconds is None for earlier in seen)
    assert trial.job_speedup == pytest.approx(comparison.baseline.job_seconds / trial.job_seconds)
    assert trial.job_interval[0] < trial.job_speedup < trial.job_interval[1]
    assert any(f" {unit} instead of" in str(comparison) for unit in ("min", "h"))


@pytest.mark.quick
def test_bad_arguments(plain):
    with pytest.raises(ValueError, match="epochs must be a whole number"):
        plain.estimate(epochs=0)
    with pytest.raises(TypeError, match="callbacks must be True or False"):
        plain.estimate(callbacks=[print])


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["mirrored", "multi_worker"])
def test_a_distributed_job_has_its_validation_too(take, strategy):
    bench = take("small().fit(x, y, epochs=5, validation_split=0.25)")
    found, (trial,) = (
        bench.estimate(config := wb.Config(strategy=strategy)),
        bench.compare(config, effort=0.1).trials,
    )
    assert (found.parts["validation"] > 0, trial.job.validation > 0, trial.provenance) == (
        True,
        True,
        "emulated",
    )
