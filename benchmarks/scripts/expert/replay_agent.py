"""replay_agent.py rewritten: one batch needs no pipeline."""

import random

import keras
import numpy as np

keras.utils.set_random_seed(0)
CELLS = np.eye(6, dtype="float32")


class Agent:
    def __init__(self):
        self.memory = []
        self.net = keras.Sequential(
            [keras.Input((6,)), keras.layers.Dense(24, "relu"), keras.layers.Dense(2)]
        )
        self.net.compile(keras.optimizers.Adam(0.01), "mse")

    def replay(self):
        for cell, move, reward, after in random.sample(self.memory, 4):
            target = self.net.predict_on_batch(CELLS[[cell]])
            target[0, move] = reward or 0.9 * self.net.predict_on_batch(CELLS[[after]]).max()
            self.net.train_on_batch(CELLS[[cell]], target)


agent, cell = Agent(), 0
for _ in range(44):
    move = random.randrange(2)
    after = max(0, cell + 2 * move - 1)
    agent.memory.append((cell, move, float(after == 5), after))
    cell = after % 5
    if len(agent.memory) >= 4:
        agent.replay()
print(agent.net.predict_on_batch(CELLS).sum())
