"""An answer about weights is judged by those that the model has now."""

import dataclasses
import pickle

import pytest

import workbench as wb
from tests import helpers
from tests.panel.test_training import X, new_model

VARIANTS = ["keras_call"]
STALE = "Measured earlier, on other weights."
TRAINING_IS_STALE = "The model no longer has the weights that this training left."


def buttons(tab):
    return [action.description for action in tab.actions.children if hasattr(action, "click")]


def test_ship_follows_the_live_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = new_model()
    model.optimizer.learning_rate = 0.0
    with wb.Workbench(model, X, X[:, 0]) as bench:
        panel, found = bench.panel(), bench.compress(variants=VARIANTS)
        ship, variant, compressed = panel._tabs["Ship"], found["keras_call"], model.get_weights()

        # None of these changes a weight.
        model.evaluate(X, X[:, 1], verbose=0)
        bench.fit(epochs=1)
        stopped = dataclasses.replace(found, status="cancelled", message="Stopped.", variants=[])
        bench._session.record(stopped)
        assert (ship.shown, STALE in ship.answer.value, buttons(ship)) == (
            [found, stopped],
            False,
            ["Save"],
        )
        conclusion = (
            bench.report("report.md").read_text().partition("## Conclusion")[2].partition("##")[0]
        )
        assert ("Stopped." in conclusion, STALE in conclusion) == (False, False)
        assert STALE not in wb.load(bench.save("runs.json")).report("report.md").read_text()

        model.optimizer.learning_rate = 0.1
        model.fit(X, X[:, 0], verbose=0)
        ship.actions.children[1].click()  # before the panel has noticed
        assert "the model no longer has" in ship.actions.children[2].value
        with pytest.raises(ValueError, match="Run compress again"):
            variant.save("old.keras")
        assert list(tmp_path.glob("*.keras")) == []
        panel._after_cell()
        assert (STALE in ship.answer.value, buttons(ship)) == (True, [])
        assert TRAINING_IS_STALE in panel._tabs["Train"].answer.value
        assert STALE in bench.report("report.md").read_text()
        assert variant.save("old.keras", earlier_weights=True).exists()
        assert pickle.loads(pickle.dumps(variant)) == variant

        model.set_weights(compressed)
        panel._after_cell()
        assert (STALE in ship.answer.value, buttons(ship)) == (False, ["Save"])


def test_after_a_restart_only_the_same_weights_count(tmp_path):
    path, trained, restarted = tmp_path / "runs.json", new_model(), new_model()
    with wb.Workbench(trained, X, X[:, 0]) as bench:
        bench.autosave(path)
        bench.fit(epochs=1)
        bench._session.record(_made_up_compression(bench))
    with wb.Workbench(restarted, X, X[:, 0]) as bench:
        with pytest.warns(UserWarning, match="2 of 2 came from other weights"):
            bench.autosave(path)
        panel = bench.panel()
        train, ship = panel._tabs["Train"], panel._tabs["Ship"]
        assert (TRAINING_IS_STALE in train.answer.value, STALE in ship.answer.value) == (True, True)
        restarted.set_weights(trained.get_weights())
        panel._after_cell()
        assert (TRAINING_IS_STALE in train.answer.value, STALE in ship.answer.value) == (
            False,
            False,
        )
        assert (buttons(ship), "press Compress again" in ship.actions.children[0].value) == (
            [],
            True,
        )


def _made_up_compression(bench):
    results = wb.load(helpers.ROOT / "tests" / "results" / "version-1-answers.json").results
    saved = next(result for result in results if result.kind == "compression")
    return dataclasses.replace(
        saved, snapshot=bench._session.snapshot, machine=bench._session.machine
    )


def test_a_scripts_model_is_judged_once_it_is_in_the_kernel(plain, tmp_path):
    variant = plain.compress(variants=VARIANTS)["keras_call"]
    model = plain.model
    stored = model.get_weights()
    model.set_weights([weight + 1 for weight in stored])
    plain.close()
    with pytest.raises(ValueError, match="no longer has"):
        variant.save(tmp_path / "model.keras")
    model.set_weights(stored)
    assert variant.save(tmp_path / "model.keras").exists()
