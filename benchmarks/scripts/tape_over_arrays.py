"""An eager tape loop over slices of arrays."""

import keras, numpy as np, tensorflow as tf

x = np.random.rand(2048, 20).astype("float32")
y = x[:, :1] * 2
net = keras.Sequential([keras.Input((20,)), keras.layers.Dense(1)])
opt = keras.optimizers.Adam()
for epoch in range(3):
    for i in range(0, len(x), 32):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((net(x[i : i + 32]) - y[i : i + 32]) ** 2)
        opt.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
