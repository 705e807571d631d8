"""A knob that would change what is learnt is declined with the reason. Harmless cases are not."""

import pytest

from tests import helpers
from tests.worker.rewrites.models import FROZEN, PADDED
from tests.worker.safety.trying import applied, case

CACHE, THREADS, PRECOMPUTE = {"cache": True}, {"parallel_map": 4}, {"precompute": True}
FUSED, LARGER, GRAPH = {"steps_per_execution": 8}, {"validation_batch_size": 256}, {"eager": False}
CASES = {
    "same_seed_pairs": (THREADS, "seeds a generator that all threads would share"),
    "endless_generator": (CACHE, "the data never ends"),
    "curriculum_variable": (
        CACHE,
        "reads `strength`, which your callback `LambdaCallback` changes",
    ),
    "sometimes_augment": (PRECOMPUTE, "draws anew in each step"),
    "batch_f1": (LARGER, "depends on the batch"),
    "checkpoint_subclass": (FUSED, "`Mine` acts after single batches"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_whole_script(tmp_path, name):
    knobs, reason = CASES[name]
    (given,) = applied(case(tmp_path, name), **knobs).readback.ignored.values()
    assert reason in given


SORTED = """
x = np.random.default_rng(0).normal(size=(4000, 4)).astype("float32")
y = np.repeat(np.float32([0, 1]), [3800, 200])
rows = tf.data.Dataset.from_tensor_slices((x, y))
"""
THROUGH = """
def through(a, b):
    return tf.ensure_shape(tf.numpy_function(work, [a, b], tf.float32), [4]), b
"""
SEED = "keras.utils.set_random_seed(0)\n"


def in_python(body, fit="", before=""):
    return (
        f"{before}\ndef work(a, b):\n   "
        f" {body}\n{THROUGH}small().fit(rows.map(through).batch(16){fit})"
    )


def dataset(body, fit="", before=""):
    return (
        f"{before}\nclass Rows(keras.utils.PyDataset):\n    at = 0\n    def __len__(self):\n       "
        f" return 16\n    def __getitem__(self, index):\n        {body}\n        return"
        f" x[index::16], y[index::16]\nsmall().fit(Rows(){fit})"
    )


def hook(name, body, base="Callback"):
    return (
        f"\nclass Hook(keras.callbacks.{base}):\n    def {name}(self, at, logs=None):\n       "
        f" {body}\n"
    )


def own_layer(body):
    return (
        "\nimport random\nclass Own(layers.Layer):\n    level = 1.0\n    def"
        " compute_output_shape(self, shape):\n        return shape\n    def call(self, a,"
        f" training=False):\n        {body}\n"
    )


def generator(body, rest=".batch(16)", fit=""):
    return (
        f"epoch = 0\ndef examples():\n    global epoch\n    {body}\n"
        "spec = tf.TensorSpec([4]), tf.TensorSpec([])\n"
        f"small().fit(tf.data.Dataset.from_generator(examples, output_signature=spec){rest}{fit})"
    )


ON_FROZEN = "on(frozen(layers.Dense(8)))"
DOUBLED = "rows.map(lambda a, b: (a * 2, b))"
LEVELS = "levels = {'noise': 1.0}\n" + hook("on_epoch_end", "levels['noise'] *= 2")
HOOKED = ", callbacks=[Hook()]"
CURSOR = "index, self.at = self.at, (self.at + 1) % 16"
NEGLECTED_MASK = """
class Summed(layers.Layer):
    def call(self, a):
        return tf.reduce_sum(a, 1)
steps = np.where(ids > 0, ids, 0)[..., None].astype("float32")
dense = layers.Dense(4, "relu", use_bias={})
small(keras.Input((None, 1)), layers.Masking(), dense, Summed()).fit(steps, labels)
"""
RARE = """
def precision(true, predicted):
    predicted = tf.round(predicted[:, 0])
    return tf.reduce_sum(tf.reshape(true, [-1]) * predicted) / (tf.reduce_sum(predicted) + 1e-7)
model = small(metrics=[precision])
model.layers[-1].bias.assign([-50.0])
"""

# The knobs, the script, and a part of the reason; None where the knob must apply.
SCRIPTS = {
    "padding through a bias": (
        {"trim_padding": True},
        PADDED + NEGLECTED_MASK.format(True),
        "without the padding",
    ),
    "padding that stays 0": ({"trim_padding": True}, PADDED + NEGLECTED_MASK.format(False), None),
    "a metric that is 0 at first": (
        LARGER,
        RARE + "model.fit(x, y, validation_data=(x, y))",
        "depends on the batch",
    ),
    "a metric that stays 0": (
        LARGER,
        RARE + "model.fit(x, y, validation_data=(x, 0 * y))",
        "was 0 on all examples",
    ),
    "a metric of each example": (
        LARGER,
        (
            "small(metrics=[lambda a, b: tf.abs(tf.reshape(a, [-1]) - b[:, 0])]).fit(x, y,"
            " validation_data=(x, y))"
        ),
        None,
    ),
    "a hook on validation batches": (
        LARGER,
        hook("on_test_batch_end", "pass") + f"small().fit(x, y, validation_data=(x, y){HOOKED})",
        "acts after each validation batch",
    ),
    "noise for the last class": (
        CACHE,
        SORTED
        + "import scipy.stats\n"
        + in_python("return a + np.float32(scipy.stats.norm.rvs()) if b else a"),
        "is random",
    ),
    "noise for one row": (
        CACHE,
        SORTED + in_python("return a + np.float32(np.random.rand()) if a[0] == x[1234, 0] else a"),
        "is random",
    ),
    "noise that a row's own seed repeats": (
        CACHE,
        SORTED + in_python("return a + np.float32(np.random.default_rng(int(b)).random())"),
        None,
    ),
    "a map that writes into the cache": (
        CACHE,
        (
            f"def work(a, b):\n    a += np.float32(np.random.rand())\n    return a\n{THROUGH}"
            f"small().fit({DOUBLED}.map(through).batch(16))"
        ),
        "writes into its input",
    ),
    "a map that scales in place": (
        CACHE,
        (
            "def work(a, b):\n    a /= 2\n    return"
            f" a\n{THROUGH}small().fit({DOUBLED}.map(through).batch(16))"
        ),
        None,
    ),
    "a map that mixes the lines of a sorted file": (
        {"vectorize": True},
        (
            "open('lines', 'w').write('1\\n' * 300 + '2\\n' * 100)\nlines ="
            " tf.data.TextLineDataset('lines').map(lambda text: tf.fill([4],"
            " tf.strings.to_number(text)))\nsmall().fit(lines.map(lambda a: (a / tf.reduce_max(a),"
            " 1.0)).batch(16))"
        ),
        "gives other results on a batch",
    ),
    "a map that mixes classes": (
        {"vectorize": True},
        SORTED + "small().fit(rows.map(lambda a, b: (a, tf.reduce_max(b) + 0 * b)).batch(16))",
        "gives other results on a batch",
    ),
    "a rare branch that mixes examples": (
        {"vectorize": True},
        (
            "def swap(a, b):\n    return tf.where(tf.random.uniform(tf.shape(a)) < 0.05,"
            " tf.reverse(a, [0]), a), b\nsmall().fit(rows.map(swap).batch(16))"
        ),
        "gives other results on a batch",
    ),
    "a whole number that mixes examples": (
        {"vectorize": True},
        (
            "def swap(a, b):\n    times = tf.cast(tf.random.uniform(tf.shape(a), 0, 3, tf.int32),"
            " tf.float32)\n    return a + times * tf.reduce_mean(a),"
            " b\nsmall().fit(rows.map(swap).batch(16))"
        ),
        "gives other results on a batch",
    ),
    "whole numbers for each example": (
        {"vectorize": True},
        (
            "def lift(a, b):\n    return a + tf.cast(tf.random.uniform(tf.shape(a), 0, 3,"
            " tf.int32), tf.float32), b\nsmall().fit(rows.map(lift).batch(16))"
        ),
        None,
    ),
    "a draw in a nested function": (
        PRECOMPUTE,
        FROZEN + "shake = tf.function(lambda a: tf.cond(a[0, 0] > 50, lambda: tf.random.shuffle(a),"
        " lambda: a))\n"
        + own_layer("return shake(a) if training else a")
        + "on(Own(), frozen(layers.Dense(8))).fit(train)",
        "draws anew",
    ),
    "a layer of one's own before the frozen ones": (
        PRECOMPUTE,
        FROZEN + own_layer("return a * 2") + "on(Own(), frozen(layers.Dense(8))).fit(train)",
        None,
    ),
    "Python's draw in an eager step": (
        GRAPH,
        own_layer("return -a if random.random() < 0.001 else a")
        + "small(keras.Input((4,)), Own(), run_eagerly=True).fit(x, y)",
        "would keep one draw",
    ),
    "an attribute that a callback sets": (
        GRAPH,
        own_layer("return a * self.level")
        + hook("on_epoch_end", "self.model.layers[0].level = at")
        + f"small(keras.Input((4,)), Own(), run_eagerly=True).fit(x, y{HOOKED})",
        "changes `level`",
    ),
    "an attribute that changes between fits": (
        GRAPH,
        own_layer("return a * self.level")
        + "model = small(keras.Input((4,)), Own(), run_eagerly=True)\n"
        "for at in range(2):\n    model.layers[0].level = at\n    model.fit(x, y)",
        "your script changes `level`",
    ),
    "a setting that a callback changes": (
        CACHE,
        in_python("return a * np.float32(levels['noise'])", HOOKED, LEVELS),
        "reads `levels`, which your callback `Hook` changes",
    ),
    "a setting that the data does not read": (
        CACHE,
        in_python("return a * 2", HOOKED, LEVELS),
        None,
    ),
    "a setting that changes while batches wait": (
        {"prefetch": 8},
        in_python(
            "return a * np.float32(levels['noise'])",
            ".repeat(), steps_per_epoch=4" + HOOKED,
            LEVELS,
        ),
        "prepared ahead would miss the change",
    ),
    "a setting that changes between fits": (
        CACHE,
        (
            f"def work(a, b):\n    return a * np.float32(level)\n{THROUGH}train ="
            " rows.map(through).batch(16)\nmodel = small()\nfor level in (1, 2):\n   "
            " model.fit(train)"
        ),
        "reads `level`, which your script changes",
    ),
    "a map that calls the model": (
        CACHE,
        "model = small()\nmodel.fit(rows.map(lambda a, b: (a, model(a[None])[0])).batch(16))",
        "which the training changes",
    ),
    "a map that calls another model": (
        CACHE,
        "teacher = small()\nsmall().fit(rows.map(lambda a, b: (a, teacher(a[None])[0])).batch(16))",
        None,
    ),
    "a variable under frozen layers": (
        PRECOMPUTE,
        FROZEN + f"scale = tf.Variable(1.0)\n{ON_FROZEN}.fit(rows.map(lambda a, b: (a * scale,"
        " b)).batch(16))",
        "reads the variable `scale`",
    ),
    "a generator that counts its epochs": (
        CACHE,
        generator("epoch += 1\n    yield from zip(x * (1 + (epoch > 5)), y)"),
        "keeps `epoch`",
    ),
    "an endless generator without steps": (
        CACHE,
        generator("while True:\n        yield x[0], y[0]"),
        "never ends",
    ),
    "a generator that ends": (
        CACHE,
        generator("yield from zip(x, y)", ".repeat().batch(16)", ", steps_per_epoch=16, epochs=3"),
        None,
    ),
    "a take behind a random map": (
        CACHE,
        (
            f"small().fit({DOUBLED}.map(lambda a, b: (a + tf.random.normal([4]),"
            " b)).take(100).batch(16))"
        ),
        "would never fill",
    ),
    "a take behind a whole shuffle": (
        CACHE,
        f"small().fit({DOUBLED}.shuffle(256).take(100).batch(16))",
        None,
    ),
    "less than one pass in all": (
        CACHE,
        f"small().fit({DOUBLED}.batch(4), steps_per_epoch=5, epochs=3)",
        "reads 15 of the 64 batches",
    ),
    "NumPy's seeded generator": (
        THREADS,
        in_python("return a * np.float32(np.random.rand())", before="np.random.seed(1)"),
        "seeded generator",
    ),
    "Python's seeded generator": (
        THREADS,
        in_python("return a * np.float32(random.random())", before="import random\nrandom.seed(1)"),
        "seeded generator",
    ),
    "a map between two seeded stages": (
        THREADS,
        (
            "np.random.seed(1)\ndef work(a, b):\n    return a *"
            f" np.float32(np.random.rand())\n{THROUGH}small().fit(rows.map(through).map(lambda a,"
            " b: (a * 2, b)).map(through).batch(16))"
        ),
        "seeded generator",
    ),
    "a generator without a seed": (
        THREADS,
        in_python("return a * np.float32(np.random.rand())"),
        None,
    ),
    "operations under a global seed": (
        THREADS,
        SEED + "small().fit(rows.map(lambda a, b: (a + tf.random.normal([4]), b)).batch(16))",
        "seeded generator",
    ),
    "two layers with one seed": (
        THREADS,
        (
            "first, second = layers.GaussianNoise(1.0, seed=1), layers.GaussianNoise(1.0,"
            " seed=1)\nsmall().fit(rows.map(lambda a, b: (first(a, training=True), second(a,"
            " training=True)[0])).batch(16))"
        ),
        "seeded generator",
    ),
    "two operations with one seed": (
        THREADS,
        (
            "def pair(a, b):\n    return a + tf.random.uniform([], seed=1), b +"
            " tf.random.uniform([], seed=1)\nsmall().fit(rows.map(pair).batch(16))"
        ),
        "seeded generator",
    ),
    "a cursor under threads": (THREADS, dataset(CURSOR), "keeps `at`"),
    "a cursor in processes": ({"processes": 2}, dataset(CURSOR), "keeps `at`"),
    "a dataset that only counts": (THREADS, dataset("self.at += 1"), None),
    "a part of a dataset in each epoch": (
        THREADS,
        dataset("pass", ", steps_per_epoch=4"),
        "covers only a part",
    ),
    "checkpoints by steps": (
        FUSED,
        "small().fit(x, y, callbacks=[keras.callbacks.ModelCheckpoint('a.keras', save_freq=3)])",
        "`ModelCheckpoint` acts after single batches",
    ),
    "checkpoints by epochs": (
        FUSED,
        hook("on_epoch_end", "pass", "ModelCheckpoint")
        + "small().fit(x, y, callbacks=[Hook('a.keras')])",
        None,
    ),
    "a function for each batch": (
        FUSED,
        "small().fit(x, y, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=print)])",
        "acts after single batches",
    ),
    "a callback that predicts some steps": (
        FUSED,
        hook("on_epoch_end", "self.model.predict(x, steps=2)") + f"small().fit(x, y{HOOKED})",
        "passes `steps`",
    ),
    "a prime number of steps": (
        FUSED,
        "small().fit(rows.repeat().batch(4), steps_per_epoch=47)",
        "no value up to 8",
    ),
    "a callback that calls the model": (
        PRECOMPUTE,
        FROZEN + hook("on_epoch_end", "print(self.model(x))") + f"{ON_FROZEN}.fit(train{HOOKED})",
        "uses `self.model`",
    ),
    "a callback that stops the model by its name": (
        PRECOMPUTE,
        FROZEN
        + hook("on_epoch_end", "net.stop_training = True")
        + f"net = {ON_FROZEN}\nnet.fit(train{HOOKED})",
        "the `stop_training` of the whole model",
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_kind_of_code(tmp_path, name):
    knobs, body, reason = SCRIPTS[name]
    ignored = applied(helpers.script(tmp_path, body), **knobs).readback.ignored
    if reason is None:
        assert ignored == {}
    else:
        assert reason in ignored.get(next(iter(knobs)), "it was applied")


def test_only_the_seeded_map_stays_serial(tmp_path):
    body = (
        SEED + f"small().fit({DOUBLED}.map(lambda a, b: (a + tf.random.normal([4]), b)).batch(16))"
    )
    setup = applied(helpers.script(tmp_path, body), **THREADS)
    maps = [stage for stage in setup.pipeline.chain() if stage.kind == "map"]
    assert [stage.arguments.get("num_parallel_calls") for stage in maps] == [4, None]
    assert "stays serial" in setup.readback.notes[-1]
