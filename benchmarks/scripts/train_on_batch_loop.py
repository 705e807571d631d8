"""train_on_batch on batches drawn from arrays."""

import keras, numpy as np

x = np.random.rand(2000, 20).astype("float32")
y = (x[:, 0] > 0.5) * 1.0
net = keras.Sequential([keras.Input((20,)), keras.layers.Dense(1, activation="sigmoid")])
net.compile("adam", "binary_crossentropy")
for i in range(300):
    rows = np.random.randint(0, len(x), 64)
    net.train_on_batch(x[rows], y[rows])
