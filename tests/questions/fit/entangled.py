"""A user's script in which callbacks, the model and the data share all that they can.

`seen` gives their state afterwards. Every value goes into the loss, so a callback that changed a
copy would change the History.
"""

import collections
import dataclasses
import os
import types
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

LOGS = os.environ["ENTANGLED_LOGS"]
beta = tf.Variable(0.0, trainable=False)
noise = keras.Variable(0.0, trainable=False)
rate = tf.Variable(0.1, trainable=False)
settings = types.SimpleNamespace(shift=0.0)
traced_once = 1.0
epochs_ended = 0
history, by_epoch, recent = [], collections.defaultdict(list), collections.deque(maxlen=2)
table, norms, draws = pd.DataFrame({"loss": []}), np.zeros(3), np.random.default_rng(0)
writer = tf.summary.create_file_writer(f"{LOGS}/held")
tf.summary.create_file_writer(f"{LOGS}/default").set_as_default()


@dataclasses.dataclass
class Note:
    epoch: int


def closure():
    weight, calls = tf.Variable(1.0, trainable=False), 0

    def loss(true, predicted):
        return weight * (true - predicted) ** 2 + beta

    def after_batch(batch, logs):
        nonlocal calls
        calls += 1
        weight.assign(1 + calls / 10)

    return loss, after_batch, lambda: (calls, float(weight))


class Gate(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.own = self.add_weight(shape=(), initializer="ones", trainable=False)
        self._plain = tf.Variable(0.0, trainable=False)
        self.stage = "cold"

    def call(self, x):
        return x * self.own + self._plain


class Above(keras.metrics.Mean):
    def __init__(self):
        super().__init__(name="above")
        self.threshold = tf.Variable(0.0, trainable=False)

    def update_state(self, true, predicted, sample_weight=None):
        super().update_state(predicted - self.threshold)


class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return rate * 0.1


class Anneal(keras.callbacks.Callback):
    ended = 0

    def __init__(self, layer, weight, metric):
        super().__init__()
        self.layer, self.weight, self.metric, self.history = layer, weight, metric, history
        self.probe = keras.Model(model.inputs[0], layer.output)

    def on_epoch_begin(self, epoch, logs=None):
        global traced_once
        beta.assign_add(1.0)
        noise.assign(noise + 0.1)
        rate.assign(rate / 2)
        settings.shift += 0.2
        traced_once = 7.0
        self.weight.assign(self.weight * 0.9)
        self.layer._plain.assign_add(0.05)
        self.metric.threshold.assign_add(1.0)
        model.layers[-1].bias.assign_add([0.01])

    def on_epoch_end(self, epoch, logs=None):
        global epochs_ended
        epochs_ended += 1
        Anneal.ended += 1
        logs["gated"] = float(tf.reduce_sum(self.probe(np.ones((1, 2), "float32"))))
        self.layer.stage = f"after {epoch}"
        self.history.append(Note(epoch))
        by_epoch[epoch].append(round(logs["loss"], 3))
        recent.append(float(draws.random()))
        table.loc[len(table)] = round(logs["loss"], 3)
        norms[epoch] += round(float(np.linalg.norm(self.model.get_weights()[1])), 3)
        with writer.as_default():
            tf.summary.scalar("beta", beta, step=epoch)
        tf.summary.scalar("noise", noise, step=epoch)


def prepare(a, b):
    shift = tf.numpy_function(lambda: np.float32(settings.shift), [], tf.float32)
    return a * traced_once + noise + tf.reshape(shift, []), b


def logged(name):
    tf.summary.flush()
    writer.flush()
    files = sorted(Path(LOGS, name).glob("events*"))
    events = [event for file in files for event in tf.compat.v1.train.summary_iterator(str(file))]
    return sorted(
        round(float(tf.make_ndarray(each.tensor)), 3)
        for event in events
        for each in event.summary.value
    )


def seen():
    return {
        "variables": [
            round(float(each.numpy()), 4)
            for each in (beta, noise, rate, gate._plain, above.threshold)
        ],
        "python": [
            settings.shift,
            traced_once,
            epochs_ended,
            Anneal.ended,
            gate.stage,
            of_closure(),
        ],
        "containers": [
            list(history),
            dict(by_epoch),
            list(recent),
            table["loss"].tolist(),
            norms.tolist(),
        ],
        "generator": draws.bit_generator.state,
        "logs": [logged("held"), logged("default")],
    }


x = np.linspace(-1, 1, 48, dtype="float32").reshape(24, 2)
rows = tf.data.Dataset.from_tensor_slices((x, x[:, :1]))
# Behind a shuffle, a map is built anew for each epoch.
train = rows.shuffle(1).map(prepare).batch(8)
gate, above = Gate(), Above()
model = keras.Sequential(
    [keras.Input((2,)), gate, keras.layers.Dense(1, kernel_initializer="ones")]
)
loss, after_batch, of_closure = closure()
model.compile(keras.optimizers.SGD(Schedule()), loss, metrics=[above])
callbacks = [
    Anneal(gate, gate.own, above),
    keras.callbacks.LambdaCallback(on_train_batch_end=after_batch),
]
arguments = {
    "x": train,
    "validation_data": rows.map(prepare).batch(8),
    "epochs": 3,
    "callbacks": callbacks,
}
model.fit(**arguments)
