"""300 epochs of 50 steps stay 15,000 updates under any knob that leaves learning alone."""

import keras
import numpy as np
import tensorflow as tf

rng = np.random.default_rng(0)
x = rng.normal(size=(1600, 8)).astype("float32")
y = (x[:, 0] > 0).astype("float32")
train = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(1600).repeat().batch(32)
val = tf.data.Dataset.from_tensor_slices((x, y)).batch(32)
model = keras.Sequential(
    [keras.Input((8,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(1, "sigmoid")]
)
model.compile("adam", "binary_crossentropy")
model.fit(train, steps_per_epoch=50, epochs=300, validation_data=val, validation_steps=5, verbose=0)
print("updates:", int(model.optimizer.iterations.numpy()))
