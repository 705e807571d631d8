"""Scripts that train more than once."""

import pytest

from tests import helpers
from tests.capture import loops

STAGES = """
model = small(metrics=["accuracy"])
keep = keras.callbacks.ModelCheckpoint("best.weights.h5", save_weights_only=True)
each = keras.callbacks.ModelCheckpoint("epoch-{epoch}.weights.h5", save_weights_only=True)
history = model.fit(x, y, epochs=10**4, validation_split=0.5, callbacks=[keep, each])
model.load_weights("best.weights.h5")
model.load_weights("epoch-10000.weights.h5")
model.save("head.keras")
keras.saving.save_weights(model, "head.weights.h5")
tf.train.Checkpoint(model=model).write("head")
assert len(history.history["val_accuracy"]) == history.epoch[-1] + 1 == 10**4
def fine_tune():
    model.fit(x, y, batch_size=64)
fine_tune()
"""


@pytest.mark.parametrize("files", ["private", "guarded"])
def test_a_later_fit_is_named_and_the_earlier_can_be_skipped(take, tmp_path, monkeypatch, files):
    monkeypatch.setenv("WORKBENCH_FILES", files)
    monkeypatch.chdir(tmp_path)
    older = dict.fromkeys(["head.keras", "head.weights.h5", "head.index"], b"trained last week")
    for name, content in older.items():
        (tmp_path / name).write_bytes(content)
    assert "Another fit follows, at train.py:27. fit_index=1 takes it" in take(STAGES)._session.workload.remarks[0]
    with take(STAGES, fit_index=1, skip_earlier=True) as second:
        estimate = second.estimate()
        assert int(second.model.optimizer.iterations) <= 8
    assert (estimate.trial.effective.batch_size, len(estimate.notes)) == (64, 1)
    assert "weights are untrained" in estimate.notes[0]
    assert helpers.files_in(tmp_path) == older | {"train.py": (tmp_path / "train.py").read_bytes()}


@pytest.mark.parametrize(
    ("body", "follows"),
    [
        ("small().fit(x, y)\nimport scipy.stats\nscipy.stats.norm.fit(y)", None),
        ("model = small(); model.fit(x, y)", None),
        ("def unused():\n    small().fit(x, y)\nsmall().fit(x, y)", None),
        ("for size in (8, 16):\n    small().fit(x, y, size)", "Another fit follows, at train.py:16"),
        (loops.WITH_A_STEP + loops.EPOCHS * 2, "Another training loop follows, at train.py:31"),
    ],
)
def test_only_a_training_that_follows_is_named(take, body, follows):
    remarks = take(body)._session.workload.remarks
    assert [remark.partition(". ")[0] for remark in remarks] == ([follows] if follows else [])


def test_a_later_loop_can_be_taken(take):
    body = loops.WITH_A_STEP + loops.EPOCHS + loops.EPOCHS.replace("in train", "in rows.batch(64)")
    assert helpers.good_burst(take(body, fit_index=1, skip_earlier=True)).effective.batch_size == 64
