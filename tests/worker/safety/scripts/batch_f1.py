"""The common hand-written F1 is averaged over batches.

Right answer: validation_batch_size is ignored; val_f1 stays.
"""

import keras
import numpy as np
from keras import ops

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = rng.normal(size=(6000, 8)).astype("float32")
y = (x[:, :1] > 1.9).astype("float32")  # 3% positives


def f1(true, predicted):
    predicted = ops.round(predicted)
    return 2 * ops.sum(true * predicted) / (ops.sum(true) + ops.sum(predicted) + 1e-7)


# As in TensorFlow's tutorial on imbalanced data.
prior = keras.initializers.Constant(np.log(0.03 / 0.97))
model = keras.Sequential(
    [
        keras.Input((8,)),
        keras.layers.Dense(16, "relu"),
        keras.layers.Dense(1, "sigmoid", bias_initializer=prior),
    ]
)
model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=[f1])
history = model.fit(x[:4000], y[:4000], validation_data=(x[4000:], y[4000:]), epochs=4, verbose=0)
print("val_f1:", history.history["val_f1"][-1], "val_loss:", history.history["val_loss"][-1])
