"""The self-test's workload.

Run: python script.py dense|lstm BYTES, where BYTES are held besides while it trains.
"""

import sys
from typing import Any

import keras
import numpy as np
import tensorflow as tf

RECURRENT = sys.argv[1] == "lstm"
BALLAST = int(sys.argv[2])
tf.config.experimental.enable_tensor_float_32_execution(False)


class Ballast:
    """Becomes a variable of BYTES in each worker, so that the snapshot stays small."""

    def __reduce__(self) -> Any:
        return (lambda: tf.Variable(tf.zeros([BALLAST // 4]), trainable=False)), ()


class Witness(keras.layers.Layer):  # type: ignore[misc]
    """Fails in a worker that this script's settings did not reach."""

    def build(self, _shape: Any) -> None:
        self.ballast = Ballast() if BALLAST else None
        with tf.device("CPU:0"):
            self.on_cpu = self.add_weight(shape=(1,), initializer="ones")

    def compute_output_shape(self, shape: Any) -> Any:
        return shape

    def call(self, inputs: Any) -> Any:
        if tf.config.experimental.tensor_float_32_execution_enabled():
            raise RuntimeError(
                "TensorFloat-32 is on in the worker, though the script turned it off"
            )
        if "CPU" not in self.on_cpu.value.device:
            raise RuntimeError(
                "A variable that the script put on the CPU is on the GPU in the worker"
            )
        return inputs * self.on_cpu


x = np.random.default_rng(0).normal(size=(512, 4, 4)).astype("float32")
train = tf.data.Dataset.from_tensor_slices((x, x[:, 0, :1])).map(lambda a, b: (a / 2, b)).batch(32)
body = keras.layers.LSTM(8) if RECURRENT else keras.layers.Flatten()
model = keras.Sequential([keras.Input((4, 4)), Witness(), body, keras.layers.Dense(1)])
model.compile("sgd", "mse", jit_compile=False)
model.fit(train)
