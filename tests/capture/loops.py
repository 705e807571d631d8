"""Training loops as people write them.

Each follows the shared prelude, and leaves its variables in `learnt`.
"""

_MODEL = """
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((4,)), layers.Dense(8, "relu"), layers.Dense(1)])
optimizer, loss_fn = keras.optimizers.SGD(0.1), keras.losses.BinaryCrossentropy(from_logits=True)
train, learnt = rows.batch(24), model.weights
"""
STEP = """
def train_step(a, b):
    with tf.GradientTape() as tape:
        loss = loss_fn(b, model(a, training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss
"""
EPOCHS = """
for epoch in range(2):
    for a, b in train:
        loss = train_step(a, b)
"""
WITH_A_STEP = _MODEL + STEP


def with_line(line, before=""):
    """The plain loop, with one more line at the start of its step."""
    return _MODEL + before + STEP.replace("    with tf", f"    {line}\n    with tf") + EPOCHS


GAN = """
keras.utils.set_random_seed(0)
BATCH = 32
generator = keras.Sequential([keras.Input((4,)), layers.Dense(8, "relu"), layers.Dense(4)])
critic = keras.Sequential([keras.Input((4,)), layers.Dense(8, "relu"), layers.Dense(1)])
g_optimizer, d_optimizer = keras.optimizers.Adam(0.01), keras.optimizers.Adam(0.01)
entropy, seeds = keras.losses.BinaryCrossentropy(from_logits=True), keras.random.SeedGenerator(0)
learnt = generator.weights + critic.weights

def train_step(real):
    noise = keras.random.normal([BATCH, 4], seed=seeds)
    with tf.GradientTape() as g_tape, tf.GradientTape() as d_tape:
        on_real, on_fake = critic(real), critic(generator(noise))
        g_loss = entropy(tf.ones_like(on_fake), on_fake)
        d_loss = entropy(tf.ones_like(on_real), on_real) + entropy(tf.zeros_like(on_fake), on_fake)
    g_optimizer.apply_gradients(zip(g_tape.gradient(g_loss, generator.weights), generator.weights))
    d_optimizer.apply_gradients(zip(d_tape.gradient(d_loss, critic.weights), critic.weights))
    return g_loss, d_loss

def train(dataset, epochs):
    for epoch in range(epochs):
        for real in dataset:
            train_step(real)
        generator.save("generator.keras")

train(tf.data.Dataset.from_tensor_slices(x).batch(BATCH), 2)
"""
PLAIN_VARIABLES = """
w, bias = learnt = tf.Variable(tf.zeros([4])), tf.Variable(0.0)
rate, losses = 0.1, []
for epoch in range(2):
    for a, b in rows.batch(24):
        with tf.GradientTape() as tape:
            error = tf.linalg.matvec(a, w) + bias - b  # a comment stays
            cost = tf.reduce_mean(error**2)
        for variable, gradient in zip([w, bias], tape.gradient(cost, [w, bias])):
            variable.assign_sub(rate * gradient)
        losses.append(cost.numpy())
assert len(losses) == 22
"""
IN_THE_BODY = (
    _MODEL
    + """
from tqdm import tqdm
def main(model, epochs):
    accuracy = keras.metrics.BinaryAccuracy(threshold=0)
    for epoch in range(epochs):
        total = 0.0
        for step, (a, b) in enumerate(tqdm(train), 1):
            a = tf.tanh(a)
            with tf.GradientTape() as tape:
                logits = model(a, training=True)
                loss_value = loss_fn(b, logits)
            grads = tape.gradient(loss_value, model.trainable_weights)
            optimizer.apply_gradients(zip(grads, model.trainable_weights))
            accuracy.update_state(b, logits)
            total += float(loss_value)
            if step % 5 == 0:
                print(epoch, step, total / step)
                model.save_weights("kept.weights.h5")
        assert step == 11
main(model, 2)
"""
)
TWO_STEPS = (
    _MODEL
    + """
class Trainer:
    def fit_data(self, a, b):
        with tf.GradientTape() as tape:
            loss = loss_fn(b, model(a))
        optimizer.apply(tape.gradient(loss, model.weights), model.weights)
        return loss
    @tf.function
    def shrink(self):
        with tf.GradientTape() as tape:
            size = sum(tf.reduce_sum(weight**2) for weight in model.weights) / 100
        optimizer.apply(tape.gradient(size, model.weights), model.weights)
    def run(self):
        for step, (a, b) in enumerate(train):
            self.fit_data(a, b)
            if step % 2 == 0:
                self.shrink()
Trainer().run()
"""
)
BY_NEXT = (
    WITH_A_STEP
    + """
batches = iter(rows.repeat().batch(24))
for step in range(20):
    a, b = next(batches)
    train_step(a, b)
"""
)
ON_AN_INTEGER = (
    _MODEL
    + """
def train_step(a, b, step):
    with tf.GradientTape() as tape:
        loss = loss_fn(b, model(a)) / tf.cast(1 + step, tf.float32)
    optimizer.apply(tape.gradient(loss, model.weights), model.weights)
    return loss
step = 0
for epoch in range(2):
    for a, b in train:
        train_step(a, b, step)
        step += 1
"""
)
RETRACING = ON_AN_INTEGER.replace("def train_step", "@tf.function\ndef train_step")
COMPILED = WITH_A_STEP.replace("def train_step", "@tf.function\ndef train_step") + EPOCHS
COUNTING = with_line("global steps; steps += 1", "steps = 0\n")
