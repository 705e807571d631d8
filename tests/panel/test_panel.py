"""The panel's logic, on real bursts but without a browser."""

import pytest

import workbench as wb
from tests import helpers
from workbench.config.knobs import KNOBS
from workbench.questions.compare.view import summary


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
    panel._picker.index = 0
    panel._restore.click()
    assert panel._controls.config == trials[0].config
    assert not panel._runs.busy
    assert panel._controls.toggle.description == "More knobs"
    panel._show_config(wb.Config(batch_size=100, steps_per_execution=8))
    assert panel._controls.toggle.description == "More knobs (1 set)"
    panel._remove.click()
    assert plain.results[0].trials == trials[1:]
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


def test_a_knob_does_not_end_a_search_and_stop_keeps_it(plain):
    panel = plain.panel()
    panel._tabs["Tune"].starters["Tune"].click()
    assert helpers.eventually(helpers.live_workers)
    panel._controls.inputs["batch_size"].value = 64
    assert panel._runs.answering
    panel.stop()
    assert panel.wait(100)
    assert [(result.kind, result.status) for result in plain.results] == [("tuning", "cancelled")]
    assert "Stopped before it finished" in panel._tabs["Tune"].answer.value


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
