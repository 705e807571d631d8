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
    assert (
        "Another fit follows, at train.py:27. fit_index=1 takes it"
        in take(STAGES)._session.workload.remarks[0]
    )
    with take(STAGES, fit_index=1, skip_earlier=True) as second:
        estimate = second.estimate()
        assert int(second.model.optimizer.iterations) <= 8
    assert (estimate.trial.effective.batch_size, len(estimate.notes)) == (64, 1)
    assert "weights are untrained" in estimate.notes[0]
    assert helpers.files_in(tmp_path) == older | {"train.py": (tmp_path / "train.py").read_bytes()}


OTHER_FITS = """
class Calibrator:
    def __init__(self, model=None):
        self.model = model
    def fit(self, values):
        self.mean = self.model.predict(x).mean() if self.model else values.mean()
    def __call__(self, values):
        return values - self.mean
def prepare(scaler):
    scaler.fit(y)
def new_scaler():
    return Calibrator()
ready = Calibrator(small())
{}
Calibrator().fit(y)
ready.fit(y)
prepare(ready)
new_scaler().fit(y)
for each in (ready, Calibrator()):
    each.fit(y)
class Late:
    def fit(self, values): ...
Late().fit(y)
tf.keras.preprocessing.image.ImageDataGenerator().fit(np.ones((2, 3, 3, 1)))
"""
KERAS_FITS = [
    "def again(net):\n    net.fit(x, y)\nagain(model)",
    "class Trainer:\n    def fit(self):\n        model.fit(x, y)\nTrainer().fit()",
    "for net in [model]:\n    net.fit(x, y, epochs=2)",
    "other = keras.models.clone_model(model)\nother.fit(x, y)",
    "class Net(keras.Model): ...\nNet().fit(x, y)",
]


def test_a_loop_is_taken_though_other_things_are_fitted_after_it(take):
    bench = take(OTHER_FITS.format(loops.WITH_A_STEP + loops.EPOCHS))
    assert (bench._session.workload.capabilities.has_fit, bench._session.workload.remarks) == (
        False,
        (),
    )


@pytest.mark.parametrize("later", helpers.long_except(KERAS_FITS, 0, 1))
def test_a_later_fit_of_keras_is_known_however_the_model_gets_there(take, later):
    (remark,) = take(f"model = small()\nmodel.fit(x, y)\n{later}")._session.workload.remarks
    assert remark.startswith("Another fit follows")


@pytest.mark.parametrize(
    ("body", "follows"),
    [
        ("small().fit(x, y)\nimport scipy.stats\nscipy.stats.norm.fit(y)", None),
        ("model = small(); model.fit(x, y)", None),
        ("def unused():\n    small().fit(x, y)\nsmall().fit(x, y)", None),
        (
            "for size in (8, 16):\n    small().fit(x, y, size)",
            "Another fit follows, at train.py:16",
        ),
        (loops.WITH_A_STEP + loops.EPOCHS * 2, "Another training loop follows, at train.py:31"),
    ],
)
def test_only_a_training_that_follows_is_named(take, body, follows):
    remarks = take(body)._session.workload.remarks
    assert [remark.partition(". ")[0] for remark in remarks] == ([follows] if follows else [])


def test_a_later_loop_can_be_taken(take):
    body = loops.WITH_A_STEP + loops.EPOCHS + loops.EPOCHS.replace("in train", "in rows.batch(64)")
    assert helpers.good_burst(take(body, fit_index=1, skip_earlier=True)).effective.batch_size == 64
