"""Comparisons through the public interface, on real workers."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import workbench as wb
from tests import helpers
from tests.measure.made_up import World
from workbench.measure import scheduler, workers
from workbench.questions.compare import run as compare
from workbench.runner import memory

# A step waits 20 ms whatever its size, so that a larger batch is faster on any machine.
WAITING = """
    def wait(batch):
        time.sleep(0.02)
        return batch
    def load(a, b):
        return tf.ensure_shape(tf.numpy_function(wait, [a], tf.float32), [None, 4]), b
    small().fit(rows.repeat().batch(16).map(load), steps_per_epoch=100)
"""


def test_a_sweep_keeps_the_order_and_few_workers(take, tmp_path, monkeypatch):
    monkeypatch.setattr(compare, "MOST_AT_ONCE", 2)
    monkeypatch.setattr(workers.warm, "most", 1)
    bench, most = take(WAITING), []
    real_round = scheduler.TurnScheduler.round
    monkeypatch.setattr(
        scheduler.TurnScheduler,
        "round",
        lambda *a: (most.append(len(helpers.live_workers())), real_round(*a)),
    )
    comparison = bench.sweep(batch_size=np.array([2, 128]), threads=[1, 2], xla=False, effort=0.5)
    assert [(t.config.batch_size, t.config.threads, t.verdict) for t in comparison.trials] == [
        (2, 1, "slower"),
        (2, 2, "slower"),
        (128, 1, "faster"),
        (128, 2, "faster"),
    ]
    assert max(most) <= 4
    for trial in comparison.trials:
        assert trial.interval[0] < trial.speedup < trial.interval[1]
        assert trial.throughput == trial.first_epoch_throughput < trial.config.batch_size / 0.02
        assert trial.startup > 0.02
        assert trial.peak_host_memory > 100e6
        assert trial.snapshot == comparison.snapshot
    assert wb.load(bench.save(tmp_path / "runs.json")).results == [comparison]


def test_workers_stay_warm_and_stopped_until_idle_or_closed(plain, monkeypatch):
    bench = plain
    bench.compare(wb.Config(batch_size=256), effort=helpers.QUICK)
    first = helpers.live_workers()
    assert [worker.status() for worker in first] == ["stopped"] * 2
    monkeypatch.setattr(workers.warm, "idle_seconds", 1.0)
    bench.compare(wb.Config(batch_size=256), effort=helpers.QUICK)
    assert helpers.live_workers() == first
    assert helpers.eventually(lambda: not helpers.live_workers())

    monkeypatch.undo()
    bench.compare(effort=helpers.QUICK)
    bench.close()
    assert not helpers.live_workers()
    assert not bench._session.folder.exists()
    with pytest.raises(ValueError, match="closed"):
        bench.compare()
    assert len(bench.results) == 3


@pytest.mark.quick
def test_a_close_call_goes_on_in_fresh_processes(plain, monkeypatch):
    world = World(lambda _: 1)
    world.install(monkeypatch)
    monkeypatch.setattr(compare, "_PATIENCE", 1000)
    monkeypatch.setattr(compare.statistics, "settled", lambda *_: False)
    (trial,) = plain.compare(wb.Config(), effort=0.4).trials
    assert (trial.turns, trial.processes) == (36, 4)
    # Each pair is a worker of the baseline and one of the setting.
    assert [len(worker.turns) for worker in world.workers] == [6, 6, 6, 6, 12, 12, 12, 12]


def test_workers_that_do_not_fit_together_alternate(take, monkeypatch):
    bench = take(WAITING)
    monkeypatch.setattr(memory, "spare", lambda: 10**9 if len(helpers.live_workers()) < 2 else -1)
    with pytest.warns(RuntimeWarning) as caught:
        comparison = bench.compare(wb.Config(batch_size=256), effort=0.4)
    assert any("alternate bursts" in str(warning.message) for warning in caught)
    assert (comparison.baseline.status, comparison.trials[0].verdict) == ("ok", "faster")
    assert comparison.trials[0].processes == 2


@pytest.mark.quick
def test_two_measurements_in_one_kernel_queue(plain):
    order = []

    def measure(name):
        task = compare.compare_task(plain._session.workload, [], effort=0.5)
        plain._session.run(task, lambda step: step.activity == "measuring" and order.append(name))

    threads = [threading.Thread(target=measure, args=(name,)) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert "".join(order) in {"aaaabbbb", "bbbbaaaa"}


@pytest.mark.quick
def test_wrong_arguments_are_refused_before_anything_runs(plain):
    for call, error, words in [
        (lambda: plain.compare({"xla": True}), TypeError, "must be a Config"),
        (lambda: plain.compare(wb.Config(device="GPU:7")), ValueError, "There is no GPU:7"),
        (lambda: plain.compare(effort=0), ValueError, "effort must be"),
        (lambda: plain.compare(max_memory="lots"), ValueError, "max_memory must be"),
        (lambda: plain.sweep(batch_size=[]), ValueError, "at least one value"),
        (lambda: plain.sweep(batchsize=[8]), TypeError, "Did you mean 'batch_size'"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert plain.results == []


SCHEDULE = """
class Slow(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        tf.debugging.assert_less(LIMIT, {}, "the new code ran")
        return 0.1
    def get_config(self):
        return dict()
"""


def test_a_class_that_is_defined_anew_is_measured_anew(plain):
    cell = {"__name__": "__main__", "keras": keras, "tf": tf, "LIMIT": 1}

    def both_uses():
        slow = cell["Slow"]
        return [wb.Config(learning_rate=slow()), wb.Config(optimizer=keras.optimizers.SGD(slow()))]

    def status(config):
        return plain.compare(config, effort=helpers.QUICK).trials[0].status

    exec(SCHEDULE.format(2), cell)
    old = both_uses()
    assert old == both_uses()
    assert status(old[1]) == "ok"
    exec(SCHEDULE.format(0), cell)
    new = both_uses()
    assert not set(old) & set(new)
    assert status(new[1]) == "failed"
    assert status(old[0]) == "ok"
    cell["LIMIT"] = -1
    assert status(both_uses()[1]) == "ok"
