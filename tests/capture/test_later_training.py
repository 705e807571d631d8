"""Scripts that train more than once."""

import contextlib

import numpy as np
import pytest

from tests import helpers
from tests.capture import loops

STAGES = """
model = small(metrics=["accuracy"])
first = model.get_weights()
np.save("first.npy", first[0])
keep = keras.callbacks.ModelCheckpoint("best.weights.h5", save_weights_only=True)
history = model.fit(x, y, epochs=10**4, validation_split=0.5, callbacks=[keep])
model.load_weights("best.weights.h5")
model.save("head.keras")
assert len(history.history["val_accuracy"]) == history.epoch[-1] + 1 == 10**4
def fine_tune():
    model.fit(x, y, batch_size=64)
fine_tune()
"""


def test_a_later_fit_is_named_and_the_earlier_can_be_skipped(take, tmp_path):
    (tmp_path / "head.keras").write_text("trained last week")
    with contextlib.chdir(tmp_path):
        comparison = take(STAGES).compare(effort=helpers.QUICK)
        assert "Another fit follows, at train.py:25. fit_index=1 takes it" in " ".join(str(comparison).split())
        second = take(STAGES, fit_index=1, skip_earlier=True)
    estimate = second.estimate()
    assert (estimate.trial.effective.batch_size, len(estimate.notes)) == (64, 1)
    assert "weights are untrained" in estimate.notes[0]
    np.testing.assert_equal(second.model.get_weights()[0], np.load(tmp_path / "first.npy"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first.npy", "head.keras", "train.py"]
    assert (tmp_path / "head.keras").read_text() == "trained last week"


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
