"""The panel's logic, on real bursts but without a browser."""

import threading

import pytest

import workbench as wb
from tests import helpers
from workbench.config.knobs import KNOBS
from workbench.questions.compare.view import summary
from workbench.runner import quiet


@pytest.mark.quick
def test_controls_start_at_the_users_values_and_say_why_they_cannot_apply(take):
    controls = take("small(steps_per_execution=3).fit(x, y, batch_size=48)").panel()._controls
    assert list(controls.inputs) == list(KNOBS)
    assert controls.config == wb.Config()
    assert (controls.inputs["batch_size"].label, controls.inputs["steps_per_execution"].label) == (
        "48 (yours)",
        "3 (yours)",
    )
    assert {name for name, control in controls.inputs.items() if control.disabled} == {
        "prefetch",
        "parallel_map",
        "cache",
        *("validation_batch_size", "precompute", "trim_padding", "vectorize", "processes"),
    }
    assert "Keras prefetches arrays" in controls.first_row.children[2].children[1].value


def test_a_newer_change_cancels_the_older_run(plain):
    panel = plain.panel()
    inputs = panel._controls.inputs
    inputs["batch_size"].value = 8
    inputs["batch_size"].value = 64  # within the debounce
    assert helpers.eventually(helpers.live_workers)
    inputs["batch_size"].value = 256
    assert panel.wait(200)
    assert [[trial.config.batch_size for trial in result.trials] for result in plain.results] == [[256]]
    assert summary(plain.results) in panel._view.sentence.value  # whichever way the verdict falls
    assert panel._stop.disabled


@pytest.mark.quick
def test_bars_appear_before_the_verdict(plain):
    panel, seen = plain.panel(), []
    panel._view.table.observe(lambda _: seen.append(panel._view.rows[-1]), "value")
    panel._controls.inputs["batch_size"].value = 256
    assert panel.wait(200)
    assert any(row.running and row.throughput and not row.trial.interval for row in seen)
    assert not seen[-1].running
    assert seen[-1].trial.interval


@pytest.mark.quick
def test_restore_remove_and_export(plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    panel = plain.panel()
    trials = [
        helpers.made_up_trial(2.0, "faster", knobs) for knobs in ({"batch_size": 100, "xla": True}, {"cache": True})
    ]
    plain._session.record(helpers.made_up_comparison(*trials))
    panel._view.actions.picker.index = 0
    panel._view.actions.restore.click()
    assert panel._controls.config == trials[0].config
    assert not panel._runs.busy
    assert panel._controls.toggle.description == "More knobs"
    panel._show_config(wb.Config(batch_size=100, steps_per_execution=8))
    assert panel._controls.toggle.description == "More knobs (1 set)"
    panel._view.actions.remove.click()
    plain._session.record(helpers.made_up_comparison(trials[0]))
    panel._view.actions.remove.click()
    assert [result.trials for result in plain.results] == [trials[1:]]
    panel._export.click()
    panel._export.click()
    assert sorted(path.name for path in tmp_path.glob("*.html")) == ["workbench-report-2.html", "workbench-report.html"]


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.quick
def test_trouble_is_a_sentence(take, closed):
    bench = take("small().fit(x[:, :3], y)")
    panel = bench.panel()
    if closed:
        bench.close()
    panel.run()
    assert panel.wait(100)
    assert ("is closed" if closed else "The code as written failed") in panel._view.sentence.value
    assert "Traceback" not in panel._view.sentence.value + panel._view.table.value


def press(panel, title, label=None):
    panel._tabs[title].starters[label or title].click()


def test_only_stop_ends_a_search_and_keeps_it(plain):
    panel = plain.panel()
    press(panel, "Tune")
    first = panel._runs._latest
    press(panel, "Tune")
    assert panel._refusal.value == ""
    panel._controls.inputs["batch_size"].value = 64
    panel._view.actions.starters["Show code"].click()
    panel.run()
    assert "Tune is still running, so Run did not start" in panel._refusal.value
    assert helpers.eventually(lambda: panel._bar.value > 0.1, 100)
    assert (panel._runs._latest, first.cancel.is_set()) == (first, False)
    panel.stop()
    assert panel.wait(100)
    assert [(result.kind, result.status) for result in plain.results] == [("tuning", "cancelled")]
    assert "Stopped before it finished" in panel._tabs["Tune"].answer.value
    assert panel._refusal.value == ""


@pytest.mark.parametrize(("title", "label"), [("Train", "Train"), ("Debug", "Debug"), ("Tune", "Tune")])
def test_a_run_that_is_stopped_while_it_waits_leaves_nothing(plain, title, label):
    panel = plain.panel()
    with quiet.sole_measurement(other := threading.Event(), lambda: None):
        press(panel, title, label)
        assert helpers.eventually(lambda: "waiting for another measurement in this kernel" in panel._status.value)
        panel._stop_other.click()
        panel.stop()
        assert panel.wait(100)
    assert (other.is_set(), list(plain.results), "Change a knob" in panel._view.sentence.value) == (True, [], True)


def test_an_answer_survives_an_empty_run_and_is_marked_after_training(take, tmp_path):
    bench = take("small().fit(x, y)")
    panel, found = bench.panel(), bench.debug(budget=1)
    press(panel, "Debug")
    panel.stop()
    assert panel.wait(100)
    assert (list(bench.results), "other weights" in panel._tabs["Debug"].answer.value) == ([found], False)
    bench.fit(epochs=1)
    assert "Measured earlier, on other weights." in panel._tabs["Debug"].answer.value
    assert "on other weights. Found no NaN" in bench.report(tmp_path / "report.html").read_text()


def test_an_error_in_drawing_is_shown_and_the_next_run_works(plain, monkeypatch):
    panel = plain.panel()
    with monkeypatch.context() as patches:
        patches.setattr(panel._view, "draw", lambda *_: 1 / 0)
        panel.run()
        assert panel.wait(100)
    assert ("ZeroDivisionError" in panel._view.sentence.value, panel._stop.disabled) == (True, True)
    panel.run()
    assert panel.wait(100)
    assert "As written" in panel._view.sentence.value


def test_show_code_is_about_the_picked_run(plain):
    panel = plain.panel()
    trials = [helpers.made_up_trial(2.0, "faster", {"batch_size": size}) for size in (100, 200)]
    plain._session.record(helpers.made_up_comparison(*trials))
    panel._view.actions.picker.index = 0
    panel._view.actions.starters["Show code"].click()
    assert panel.wait(100)
    assert [answer.config for answer in panel._view.actions.shown] == [trials[0].config]
    assert (panel._view.actions.picker.index, ".batch(100)" in panel._view.actions.answer.value) == (0, True)
    panel._view.actions.picker.index = 1
    assert (panel._view.actions.answer.value, ".batch(100)" in helpers.static_html(panel)) == ("", True)


@pytest.mark.quick
def test_a_bad_option_in_a_tab_is_a_sentence(plain):
    tab = plain.panel()._tabs["Tune"]
    tab.options.children[0].children[2].value = "4"
    tab.starters["Tune"].click()
    assert "with its unit" in tab.notice.value
    assert not plain.panel()._runs.busy


def test_the_spare_serves_the_next_change(plain):
    panel = plain.panel()
    panel.run()
    assert panel.wait(200)
    waiting = {worker.pid for worker in helpers.live_workers()}
    assert plain.compare(wb.Config(batch_size=64), effort=helpers.QUICK).trials[0].effective.batch_size == 64
    assert {worker.pid for worker in helpers.live_workers()} == waiting
