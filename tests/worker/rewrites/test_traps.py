"""A rewrite that would change what is learnt is ignored, with the reason."""

import pytest

from tests import helpers
from tests.worker.rewrites.models import FROZEN, PADDED, PYTHON
from tests.worker.safety.trying import applied, code_for, read_back

POSITIONS = """
class Placed(layers.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.places = words(), layers.Embedding(30, 4)
    def call(self, a):
        return self.words(a) + self.places(tf.range(tf.shape(a)[1]))
    def compute_mask(self, a, mask=None):
        return keras.ops.not_equal(a, 0)
"""
OWN_LAYER = """
class Own(layers.Layer):
    calls = 0
    def call(self, a):
        {}
    def compute_output_shape(self, shape):
        return shape
small(keras.Input((4,)), Own(name="own"), run_eagerly=True).fit(x, y)
"""
TRAPS = {
    "random map": (
        {"precompute": True},
        FROZEN + "def shake(a, b):\n    return a + tf.random.normal([4]), b\n"
        "on(frozen(layers.Dense(8))).fit(rows.map(shake).batch(16))",
        "the map `shake` is random",
    ),
    "random python": (
        {"precompute": True},
        FROZEN + PYTHON + "def work(a):\n    return a * np.float32(np.random.rand())\n"
        "on(frozen(layers.Dense(8))).fit(rows.map(through).batch(16))",
        "the map `through` is random",
    ),
    "noise before": (
        {"precompute": True},
        FROZEN + "on(layers.GaussianNoise(0.1, name='noise'), frozen(layers.Dense(8))).fit(train)",
        "`noise` draws anew",
    ),
    "dropout within": (
        {"precompute": True},
        FROZEN + "on(frozen(layers.Dense(8), layers.Dropout(0.5, name='drop'),"
        " layers.Dense(8))).fit(train)",
        "`drop` draws anew",
    ),
    "batch statistics": (
        {"precompute": True},
        FROZEN + "class Always(layers.BatchNormalization):\n    def call(self, a):\n"
        "        return (a - tf.reduce_mean(a, 0)) * self.gamma\n"
        "on(frozen(layers.Dense(8), Always())).fit(train)",
        "the loss goes from",
    ),
    "too large": (
        {"precompute": True},
        FROZEN
        + "many = tf.data.Dataset.range(10**9).map(lambda i: (tf.ones([4]), 1.0)).batch(16)\n"
        "on(frozen(layers.Dense(4096))).fit(many)",
        "too much for this machine's memory",
    ),
    "other examples": (
        {"precompute": True},
        FROZEN + "on(frozen(layers.Dense(8))).fit(rows.shuffle(256).take(64).batch(16))",
        "picks other training examples",
    ),
    "trained first": (
        {"precompute": True},
        FROZEN + "on(layers.Dense(4), frozen(layers.Dense(8))).fit(train)",
        "a trainable layer comes before",
    ),
    "no mask": (
        {"trim_padding": True},
        PADDED + "small(words(mask_zero=False), layers.GRU(4)).fit(batches(ids, labels))",
        "`words` has no mask_zero=True",
    ),
    "mask ignored": (
        {"trim_padding": True},
        PADDED + "small(words(), layers.Conv1D(4, 2, name='near'),"
        " layers.GlobalAveragePooling1D()).fit(ids, labels)",
        "the layer `near` ignores the mask",
    ),
    "fixed length": (
        {"trim_padding": True},
        PADDED + "small(keras.Input((30,)), words(), layers.Flatten()).fit(ids, labels)",
        "fails on shorter rows",
    ),
    "positions": (
        {"trim_padding": True},
        PADDED + POSITIONS + "small(Placed(), layers.GlobalAveragePooling1D()).fit(front, labels)",
        "the positions would shift",
    ),
    "weights for a mask": (
        {"trim_padding": True},
        PADDED
        + "small(words(mask_zero=False)).fit(batches(ids, (ids % 2)[..., None], (ids > 0) * 1.0))",
        "the loss goes from",
    ),
    "one draw": (
        {"vectorize": True},
        (
            "small().fit(rows.map(lambda a, b: (a + tf.random.normal(tf.shape(a)) *"
            " tf.random.uniform([]), b)).batch(16))"
        ),
        "would draw once for a whole batch",
    ),
    "another axis": (
        {"vectorize": True},
        (
            "small().fit(rows.map(lambda a, b: (tf.reverse(a, [0]) + tf.random.normal(tf.shape(a)),"
            " b)).batch(16))"
        ),
        "gives other results on a batch",
    ),
    "shared dataset": (
        {"vectorize": True},
        (
            "every = rows.map(lambda a, b: (a * 2, b))\n"
            "small().fit(every.take(192).batch(16), validation_data=every.skip(192).batch(16))"
        ),
        "other code of yours uses",
    ),
    "for training only": (
        {"vectorize": True},
        (
            "def ready(data, training):\n    if training:\n        data = data.map(lambda a, b: (a"
            " * 2, b))\n    return data.batch(16)\nsmall().fit(ready(rows, True),"
            " validation_data=ready(rows, False))"
        ),
        "other code of yours uses",
    ),
    "a counter": (
        {"processes": 2},
        PYTHON + "seen = []\ndef work(a):\n    seen.append(1)\n    return"
        " a\nsmall().fit(rows.map(through).batch(16))",
        "keeps something from call to call",
    ),
    "a dataset's generator": (
        {"processes": 2},
        (
            "class Noisy(keras.utils.PyDataset):\n    rng = np.random.default_rng(0)\n"
            "    def __len__(self):\n        return 8\n    def __getitem__(self, at):\n"
            "        return self.rng.normal(size=(8, 4)), y[:8]\nsmall().fit(Noisy())"
        ),
        "a generator that all processes would share",
    ),
    "metric of a batch": (
        {"validation_batch_size": 64},
        (
            "def spread(labels, predicted):\n    return tf.reduce_max(predicted) -"
            " tf.reduce_min(predicted)\nsmall(metrics=[spread]).fit(rows.batch(16),"
            " validation_data=rows.batch(4))"
        ),
        "depends on the batch: on the same examples, the spread goes from",
    ),
    "python draws": (
        {"eager": False},
        OWN_LAYER.format("return a * np.random.uniform(0.5, 1.5)"),
        "a graph runs the step's Python only once",
    ),
    "python counts": (
        {"eager": False},
        OWN_LAYER.format("self.calls += 1; return a"),
        "changes `own.calls`",
    ),
    "needs values": (
        {"eager": False},
        OWN_LAYER.format("return a * a.numpy().max()"),
        "cannot run as a graph",
    ),
}
IN_SHORT_TIER = (
    "dropout within",
    "random map",
    "positions",
    "one draw",
    "python draws",
)
# Only a worker knows the lines of the stages. The last case takes the whole way in the short tier.
IN_A_WORKER = ["shared dataset", "for training only", "metric of a batch"]
IN_THIS_PROCESS = [name for name in TRAPS if name not in IN_A_WORKER]


@pytest.mark.parametrize("name", helpers.long_except(IN_THIS_PROCESS, *IN_SHORT_TIER))
def test_it_is_ignored(tmp_path, name):
    knobs, body, reason = TRAPS[name]
    ((knob, value),) = knobs.items()
    script = helpers.script(tmp_path, body)
    setup = applied(script, **knobs)
    assert reason in setup.readback.ignored.get(knob, "it was applied")
    assert read_back(setup, knob) != value
    assert code_for(script, **knobs).startswith(f"# {knob} is left out: ")


@pytest.mark.parametrize("name", helpers.long_except(IN_A_WORKER, "metric of a batch"))
def test_it_is_ignored_in_a_worker(take, name):
    knobs, body, reason = TRAPS[name]
    ((knob, value),) = knobs.items()
    bench = take(body)
    trial = helpers.good_burst(bench, **knobs)
    assert reason in trial.ignored.get(knob, "it was applied")
    assert getattr(trial.effective, knob) != value
    assert bench.code(trial).startswith(f"# {knob} is left out: ")
