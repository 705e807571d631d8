"""A training belongs to the kernel: every panel shows it, and every end keeps its weights."""

import contextlib
import time

import ipywidgets
import keras
import numpy as np
import pytest

import workbench as wb
from tests import helpers
from workbench.panel import places

pytestmark = pytest.mark.usefixtures("short_runs")

X = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")


def new_model(*widths):
    model = keras.Sequential([keras.Input((4,)), *map(keras.layers.Dense, widths or (8, 1))])
    model.compile("sgd", "mse")
    return model


def updates(model):
    return int(model.optimizer.iterations.numpy())


def same_weights(one, other):
    return all(map(np.array_equal, one, other))


@pytest.fixture
def run_cell(monkeypatch):
    """Runs the cell `Workbench(model, x, y)` again."""
    with contextlib.ExitStack() as stack:

        def run(model, **options):
            run_id = str(time.monotonic_ns())
            monkeypatch.setattr(places, "running_cell", lambda: (str(id(stack)), run_id))
            bench = stack.enter_context(wb.Workbench(model, X, X[:, 0], **options))
            bench.panel().show()
            return bench, bench.panel()

        yield run


def start_training(panel):
    """It goes on until something ends it."""
    tab = panel._tabs["Train"]
    tab.options.children[0].children[1].value = "1000000"
    tab.starters["Train"].click()
    assert helpers.eventually(lambda: "<img" in tab.curve.value, 100)


def press(tab, label):
    next(action for action in tab.actions.children if action.description == label).click()


@pytest.mark.parametrize("ending", helpers.long_except(["End that run", "Stop"], "End that run"))
def test_a_new_workbench_on_the_same_model_shows_it_and_gets_its_result(run_cell, ending):
    model = new_model()
    old, old_panel = run_cell(model)
    start_training(old_panel)
    new, panel = run_cell(model)
    tab = panel._tabs["Train"]
    assert ("epoch" in panel._status.value, panel._stop.disabled, "<img" in tab.curve.value) == (
        True,
        False,
        True,
    )
    assert (panel._pages.children[panel._pages.selected_index], panel.wait(0.1)) == (tab.box, False)
    tab.starters["Train"].click()
    assert "A training is still running" in panel._refusal.value

    if ending == "End that run":
        panel.run()
        assert helpers.eventually(
            lambda: "waiting for Train in another panel" in panel._status.value
        )
    (panel._stop if ending == "Stop" else panel._stop_other).click()
    assert panel.wait(100)
    assert updates(model) > 0
    assert new.results[0] is old.results[-1]
    assert "The model keeps what it learnt" in tab.answer.value
    assert ("no longer" in tab.answer.value, tab.curve.value, panel._stop.disabled) == (
        False,
        "",
        True,
    )
    assert new._session.snapshot.weights == old._session.snapshot.weights


def test_a_new_model_gets_the_weights_only_when_asked(run_cell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained, model = new_model(), new_model()
    start_training(run_cell(trained)[1])
    _, panel = run_cell(new_model(3, 1))
    tab = panel._tabs["Train"]
    assert "the model of another Workbench" in tab.whose.value
    panel.stop()
    assert panel.wait(100)
    assert [action.description for action in tab.actions.children] == ["Save that model", ""]

    before = model.get_weights()
    bench, panel = run_cell(model)  # the cell runs a third time, after the training has ended
    tab = panel._tabs["Train"]
    panel.stop()
    assert panel.wait(100)
    assert "the model of another Workbench" in tab.answer.value
    assert (updates(trained) > 0, same_weights(model.get_weights(), before)) == (True, True)
    assert "training" not in [result.kind for result in bench.results]
    press(tab, "Save that model")
    assert same_weights(
        keras.saving.load_model("trained-model.keras").get_weights(), trained.get_weights()
    )
    press(tab, "Copy its weights to this model")
    assert panel.wait(100)
    assert (same_weights(model.get_weights(), trained.get_weights()), updates(model)) == (
        True,
        updates(trained),
    )
    assert (bench.results[-1].kind, "wb-warning" in tab.answer.value, tab.actions.children) == (
        "training",
        False,
        (),
    )


SLOW_END = """
class Upload(keras.callbacks.Callback):
    def on_train_end(self, logs=None):
        time.sleep({seconds})
small().fit(x, y, callbacks=[Upload()])
"""


@pytest.mark.parametrize("seconds", helpers.long_except([0, 12], 0))
def test_closing_keeps_the_weights_of_a_script(take, seconds):
    bench = take(SLOW_END.format(seconds=seconds))
    start_training(bench.panel())
    bench.close()
    assert (bench.results[-1].status, updates(bench.model) > 0) == ("cancelled", True)


@pytest.mark.quick
def test_a_replaced_panel_gives_up_its_widgets_and_can_be_shown_again(run_cell):
    def count():
        module = ipywidgets.widgets.widget
        return len(
            module._instances if hasattr(module, "_instances") else ipywidgets.Widget.widgets
        )

    def show():
        bench, panel = run_cell(model)
        panel.stop()
        assert panel.wait(100)
        trial = helpers.made_up_trial(2.0, "faster", {"batch_size": 64})
        bench._session.record(helpers.made_up_comparison(trial))
        return panel

    model = new_model()
    first, with_one = show(), count()
    show()
    show()
    assert count() == with_one
    first.show()
    first.stop()
    assert first.wait(100)
    assert (first._widget.comm is not None, "batch 64" in first._view.table.value) == (True, True)
