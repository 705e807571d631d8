"""Tape loops over anything but a tf.data.Dataset. Each leaves its weights in `learnt`."""

import textwrap

START = """
keras.utils.set_random_seed(0)
net = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
opt = keras.optimizers.SGD(0.05)
t = x[:, :1] * 2
def step(a, b):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((net(a) - b) ** 2)
    opt.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
    return loss
def batches(size):
    for at in range(0, len(x), size):
        yield x[at : at + size], t[at : at + size]
"""
END = "\nlearnt = net.get_weights()\n"


def tape(inputs, targets, depth):
    lines = f"""with tf.GradientTape() as tape:
    loss = tf.reduce_mean((net({inputs}) - {targets}) ** 2)
opt.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
"""
    return textwrap.indent(lines, "    " * depth)


# The loop, its epochs, the number of batches in one, and the rows of the first.
TAKEN = {
    "slices": (
        "for epoch in range(3):\n    for i in range(0, len(x), 48):\n"
        + tape("x[i:i + 48]", "t[i:i + 48]", 2),
        (3, 6, 48),
    ),
    "drawn rows of float64": (
        "t = t.astype('float64')\nfor n in range(20):\n    picked = np.random.randint(0, 256, 24)\n"
        + tape("x[picked] + np.random.normal(size=(24, 4))", "t[picked,\n 0].reshape(-1, 1)", 1)
        + "    if n % 5 == 0: print(n, float(loss))",
        (1, 20, 24),
    ),
    "a shuffle in a function": (
        "def train(x, t, size):\n  for epoch in range(2):\n    order = np.random.permutation(256)\n"
        "    for k in range(256 // size):\n        part = order[k * size : (k + 1) * size]\n"
        "        a, b = x[part], t[part]\n" + tape("a", "b", 2) + "train(x, t, 64)",
        (2, 4, 64),
    ),
    "prints within": (
        "for i in range(0, 256, 32):\n    with tf.GradientTape() as tape:\n"
        "        loss = tf.reduce_mean((net(x[i:i + 32]) - t[i:i + 32]) ** 2)\n"
        "        print('batch %d: loss %f' % (i, loss.numpy()))\n"
        "    gradients = tape.gradient(loss, net.trainable_weights)\n"
        "    if i % 64 == 0:\n        print(i,\n              float(loss))\n"
        "    opt.apply(gradients, net.trainable_weights)\n",
        (1, 8, 32),
    ),
    "zip": (
        "xs, ts = np.split(x, 8), np.split(t, 8)\n"
        "for n, (a, b) in enumerate(zip(xs, ts), 1):\n    print(n, step(a, b))",
        (1, 8, 32),
    ),
    "a list": (
        "parts = list(batches(16))\nfor epoch in range(2):\n  for part in parts: step(*part)",
        (2, 16, 16),
    ),
    "a generator": ("for e in range(2):\n  for a, b in batches(64): step(a, b)", (2, 4, 64)),
    "next": ("stream = batches(8)\nfor n in range(12): step(*next(stream))", (1, 12, 8)),
    "while": (
        "for e in range(2):\n  at = 0\n  while at < len(x):\n"
        "    step(x[at : at + 100], t[at : at + 100])\n    at += 100",
        (2, 3, 100),
    ),
    "a break": (
        "n = 0\nwhile True:\n  n += 1\n  step(x[n : n + 8], t[n : n + 8])\n  if n == 7: break",
        (1, 7, 8),
    ),
    "all rows": ("for epoch in range(9):\n" + tape("x", "t", 1), (1, 9, 256)),
    "a graph": (
        "fast = tf.function(step)\nfor i in range(0, 256, 32): fast(x[i : i + 32], t[i : i + 32])",
        (1, 8, 32),
    ),
    "a critic": (
        "for i in range(4):\n  a, b = x[i::4], t[i::4]\n"
        "  for _ in range(3): step(a, b)\n  step(a, -b)",
        (1, 4, 64),
    ),
    "a trainer": (
        "class Trainer:\n  def __init__(self): self.x, self.size, self.losses = x, 32, []\n"
        "  def learn(self, a): self.losses.append(step(a, a[:, :1]))\n"
        "  def run(self):\n    for i in range(0, len(self.x), self.size):\n"
        "      self.learn(self.x[i : i + self.size])\nTrainer().run()",
        (1, 8, 32),
    ),
    "two datasets": (
        "data = rows.batch(32)\nfor (a, _), (b, _) in zip(data, data): step(a, b[:, :1])",
        (1, 8, 32),
    ),
}
# The loop, and why it gives no step.
LEFT = {
    "a rare step": ("for n in range(99):\n  if n > 9: step(x, t)", "only in some of its rounds"),
    "a queue": ("parts = list(batches(8))\nwhile parts: step(*parts.pop())", "uses up its data"),
    "an iterator": ("pairs = zip([x], [t])\nfor a, b in pairs: step(a, b)", "read only once"),
    "the model's own data": (
        "def played():\n  yield x, net(x)\nfor a, b in played(): step(a, b)",
        "that the training changes",
    ),
    "an end by the loss": (
        "at, loss = 0, 9\nwhile loss > 1:\n"
        "  loss = step(x[at : at + 8], t[at : at + 8])\n  at += 8",
        "counts in `at`",
    ),
    "two phases": (
        "for e in range(2):\n  for a, b in batches(8): step(a, b)\n"
        "  for a, b in batches(4): step(a, b)",
        "has no one step",
    ),
}
