"""`fit` trains as `model.fit` does, and leaves the user's objects as that does.

Keras itself gives the right values.
"""

import os
import signal
import threading
import types
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from matplotlib.figure import Figure

import workbench as wb
from tests import helpers
from tests.worker.strategies.models import assert_same_weights
from workbench.compat.tensorflow_private import summary_defaults

SCRIPT = Path(__file__).with_name("entangled.py")
X, Y = np.ones((16, 2), "float32"), np.zeros(16, "float32")


def entangled(logs):
    """Run the script up to its fit, as a cell would."""
    cell = types.ModuleType("__main__")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENTANGLED_LOGS", str(logs))
        exec(compile(SCRIPT.read_text().rpartition("model.fit(")[0], SCRIPT, "exec"), vars(cell))
    return cell


def shown(cell):
    seen = cell.seen()
    assert all(type(note) is cell.Note for note in cell.history)
    return repr(seen)


@pytest.fixture(autouse=True)
def no_default_writer():
    yield
    summary_defaults().update(writer=None)


@pytest.fixture(scope="module")
def by_keras(tmp_path_factory):
    """After each of two fits: the History, the weights, and all else."""
    cell, found = entangled(tmp_path_factory.mktemp("keras")), []
    for _ in range(2):
        history = cell.model.fit(**cell.arguments, shuffle=False, verbose=0).history
        found.append(
            types.SimpleNamespace(
                history=history, weights=cell.model.get_weights(), shown=shown(cell)
            )
        )
        found[-1].logs = cell.seen()["logs"]
    summary_defaults().update(writer=None)
    return found


def assert_same_history(history, expected):
    assert history.history == {
        name: pytest.approx(values, abs=1e-4) for name, values in expected.items()
    }


def assert_as_keras(cell, history, expected):
    assert_same_history(history, expected.history)
    assert_same_weights(cell.model.get_weights(), expected.weights)
    assert shown(cell) == expected.shown


def test_live_objects_train_and_end_as_under_keras(by_keras, tmp_path):
    cell = entangled(tmp_path)
    with wb.Workbench(cell.model, **cell.arguments) as bench:
        assert_as_keras(cell, bench.fit(), by_keras[0])
        histories = []  # as in the panel, whose thread has no default writer
        thread = threading.Thread(target=lambda: histories.append(bench.fit()))
        thread.start()
        thread.join()
        assert_as_keras(cell, histories[0], by_keras[1])


@pytest.mark.parametrize("in_kernel", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_script_trains_and_logs_as_under_keras(by_keras, tmp_path, monkeypatch, in_kernel):
    monkeypatch.setenv("ENTANGLED_LOGS", str(tmp_path))
    with wb.Workbench.from_script(SCRIPT) as bench:
        if in_kernel:
            assert bench.model
        for expected in by_keras:
            assert_same_history(bench.fit(), expected.history)
        assert_same_weights(bench.model.get_weights(), expected.weights)
        assert bench.model.layers[0].stage == "after 2"
    assert entangled(tmp_path).seen()["logs"] == expected.logs


@pytest.mark.parametrize(
    "config",
    [
        wb.Config(strategy="multi_worker"),
        pytest.param(wb.Config(strategy="mirrored"), marks=pytest.mark.long),
        pytest.param(wb.Config(cache=True, steps_per_execution=3), marks=pytest.mark.long),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*had no effect")
def test_callbacks_given_to_fit_act_under_a_config(by_keras, tmp_path, config):
    cell = entangled(tmp_path)
    with wb.Workbench(cell.model, **cell.arguments | {"callbacks": None}) as bench:
        assert_as_keras(cell, bench.fit(config, callbacks=cell.callbacks), by_keras[0])


@pytest.mark.filterwarnings("ignore:.*It resumed from the last checkpoint")
def test_a_restart_keeps_what_callbacks_have_changed(tmp_path):
    beta, losses = tf.Variable(0.0), {}

    def begin(epoch, logs):
        beta.assign_add(1.0)
        if epoch == 2 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    model = linear(lambda true, predicted: 0 * predicted + beta)
    hooks = keras.callbacks.LambdaCallback(
        begin, lambda epoch, logs: losses.update({epoch: logs["loss"]})
    )
    with wb.Workbench(model, X, Y, callbacks=[hooks]) as bench:
        bench.fit(checkpoint=tmp_path / "kept")
    assert (bench.results[-1].restarts, float(beta), losses) == (1, 3, {0: 1, 1: 2, 2: 3})


def linear(loss="mse", optimizer=None):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(optimizer or keras.optimizers.SGD(0.01), loss)
    return model


class Curriculum(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.level, self.ended, self.scale = 1.0, 0, 1.0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X * self.scale, Y + self.ended

    def on_epoch_end(self):
        self.ended += 1
        self.scale = self.level


def test_a_py_dataset_gets_its_hooks_and_the_callbacks_in_the_order_of_keras(tmp_path):
    def parts():
        data = Curriculum()
        harder = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: setattr(data, "level", data.level + 1)
        )
        return linear(), data, [harder]

    plain, expected_data, callbacks = parts()
    expected = plain.fit(expected_data, epochs=4, callbacks=callbacks, verbose=0).history
    model, data, callbacks = parts()
    with wb.Workbench(model, data, callbacks=callbacks) as bench:
        bench.fit(epochs=2, checkpoint=tmp_path)
        assert_same_history(bench.fit(epochs=4, checkpoint=tmp_path), expected)
    assert vars(data) == vars(expected_data)


@pytest.mark.long
def test_functions_share_the_kernels_variable_with_its_callbacks():
    beta = tf.Variable(0.0)
    raising = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: beta.assign_add(1.0))

    def build_model():
        return linear(lambda true, predicted: 0 * predicted + beta)

    with wb.Workbench.from_functions(
        build_model, lambda: {"x": X, "y": Y, "callbacks": [raising]}
    ) as bench:
        assert bench.fit(epochs=2).history["loss"] == [1, 2]
        assert bench.fit(epochs=2, callbacks=[raising]).history["loss"] == [3, 4]
    assert float(beta) == 4


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:It trained with Adam")
def test_a_callback_gets_the_optimizer_of_the_config_and_what_cannot_come_back_is_named():
    optimizer, axes = keras.optimizers.SGD(0.01), Figure().subplots()
    model = linear(optimizer=optimizer)

    def begin(epoch, logs):
        optimizer.learning_rate = 0.0
        axes.plot([epoch])

    with wb.Workbench(model, X, Y, callbacks=[keras.callbacks.LambdaCallback(begin)]) as bench:
        with pytest.warns(
            RuntimeWarning, match="The training changed `?axes`?, but yours stays as it was"
        ):
            assert bench.fit(wb.Config(optimizer="adam"), epochs=2).history["loss"] == [4, 4]
        with Path(os.devnull).open("w") as log, pytest.raises(wb.WorkloadError, match="uses `log`"):
            bench.fit(callbacks=[keras.callbacks.LambdaCallback(lambda *_: log.write("begun"))])


def test_steps_per_epoch_under_another_batch_size_round_down_as_in_the_patch(tmp_path):
    script = helpers.script(tmp_path, """
        rows = tf.data.Dataset.from_tensor_slices((x, y)).repeat().batch(8)
        small(keras.Input((4,))).fit(rows, steps_per_epoch=5)
    """)  # fmt: skip
    with wb.Workbench.from_script(script) as bench:
        bench.fit(wb.Config(batch_size=16), epochs=1)
        assert bench.results[-1].steps_per_epoch == 2
