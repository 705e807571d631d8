"""Each knob takes effect.

The proof comes from the user's own code, which writes down what it sees in the worker.
"""

import contextlib
import functools
import json
import sys

import pytest

import workbench as wb
from tests import helpers
from tests.worker.safety.trying import applied, read_back
from workbench.capture.building import build
from workbench.runner import memory

SPY = """
import json, threading

def note(**seen):
    with open(sys.argv[1], "a") as file:
        file.write(json.dumps(seen) + "\\n")

class Spy(layers.Dense):
    def call(self, inputs):
        if tf.is_symbolic_tensor(inputs):
            note(**{self.name: {
                "rows": inputs.shape[0],
                "dtype": inputs.dtype.name,
                "weights": self.variable_dtype,
                "xla": tf.__internal__.get_enclosing_xla_context() is not None,
                "replicas": tf.distribute.get_strategy().num_replicas_in_sync,
                "threads": tf.config.threading.get_intra_op_parallelism_threads(),
            }})
        return super().call(inputs)

class Net(keras.Sequential):
    def train_step(self, data):
        note(optimizer=type(self.optimizer).__name__, fused=self.steps_per_execution)
        return super().train_step(data)

model = Net([keras.Input((4,)), Spy(8, name="hidden"), Spy(1, name="out")])
model.compile("adam", "mse")
"""

# Older Keras traces one step for batches of any size.
TRACED_64 = {64, None} if helpers.OLDER_KERAS else {64}
READS = """
reading, count = [], [0]
def read(row):
    reading.append(1)
    count[0] += 1
    note(at_once=len(reading), reads=count[0])
    time.sleep(0.002)
    reading.pop()
    return row
def load(row, label):
    return tf.ensure_shape(tf.numpy_function(read, [row], tf.float32), row.shape), label
"""


ARRAYS = "model.fit(x, y)"
# Several tests look at each of these runs on arrays.
IN_FLOAT16 = {"precision": "mixed_float16", "batch_size": 64}
WITH_XLA = {"precision": "mixed_bfloat16", "xla": True}
FOR_PIPELINES = {"prefetch": 2, "parallel_map": 4, "cache": True}
OF_THE_PROCESS = {"threads": 1, "allocator": "pooled", "device": "CPU:0", "steps_per_execution": 4}
WITHOUT_XLA = "model.compile('sgd', 'mse', jit_compile=True); model.fit(x, y)"


@pytest.fixture(scope="module")
def spied(tmp_path_factory):
    """Run a burst, and give its trial and what the spy saw. No snapshot or burst is repeated."""
    log = tmp_path_factory.mktemp("spied") / "seen"

    @functools.cache
    def bench_for(code):
        script = helpers.script(tmp_path_factory.mktemp("script"), SPY + code)
        return stack.enter_context(wb.Workbench.from_script(script, args=[log]))

    @functools.cache
    def run(code, **knobs):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("WORKBENCH_FILES", "real")  # or the notes would stay within the worker
            bench = bench_for(code)
            log.write_text("")
            trial = helpers.good_burst(bench, **knobs)
        return trial, notes_in(log)

    with contextlib.ExitStack() as stack:
        yield run


def notes_in(log):
    notes = [json.loads(line) for line in log.read_text().splitlines()]
    return lambda key: [note[key] for note in notes if key in note]


@pytest.mark.parametrize(
    "data",
    [
        "x, y",
        "rows.batch(16).map(lambda a, b: (a + 1, b)).prefetch(1)",
        "rows.batch(16).unbatch().batch(4)",
    ],
)
@pytest.mark.quick
def test_batch_size(spied, data):
    knobs = IN_FLOAT16 if data == "x, y" else {"batch_size": 64}
    trial, seen = spied(f"model.fit({data})", **knobs)
    assert (seen("hidden")[-1]["rows"] in TRACED_64, trial.effective.batch_size) == (True, 64)


def test_batches_baked_into_the_source_are_rebatched(spied):
    trial, seen = spied(
        "model.fit(tf.data.Dataset.from_tensor_slices((x.reshape(16, 16, 4), y.reshape(16, 16))))",
        batch_size=64,
    )
    assert (seen("hidden")[-1]["rows"] in TRACED_64, trial.effective.batch_size) == (True, 64)
    assert "rebatch" in trial.notes[0]


def test_a_batch_larger_than_the_data_is_capped(plain, take):
    comparison = plain.compare(wb.Config(batch_size=1000), effort=helpers.QUICK)
    assert (comparison.trials[0].effective.batch_size, comparison.trials[0].ignored) == (256, {})
    assert "Batch 1,000 is capped at 256" in str(comparison)
    assert "no effect" not in str(comparison)
    already_whole = take("small().fit(x, y, batch_size=500)")
    assert (
        "batches of 256" in helpers.good_burst(already_whole, batch_size=1000).ignored["batch_size"]
    )


@pytest.mark.parametrize(
    ("knobs", "dtype", "optimizer"),
    [
        (IN_FLOAT16, "float16", "LossScaleOptimizer"),
        (WITH_XLA, "bfloat16", "Adam"),
        (OF_THE_PROCESS, "float32", "Adam"),
    ],
)
@pytest.mark.quick
def test_precision(spied, knobs, dtype, optimizer):
    trial, seen = spied(ARRAYS, **knobs)
    assert (seen("hidden")[-1]["dtype"], seen("hidden")[-1]["weights"]) == (dtype, "float32")
    assert seen("out")[-1]["dtype"] == "float32"
    assert seen("optimizer")[-1] == optimizer
    assert trial.effective.precision == knobs.get("precision", "float32")
    assert not trial.notes


@pytest.mark.parametrize(
    "model",
    [
        (
            "keras.Sequential([keras.Input((2, 2)), layers.Flatten(), Exact(5000, 2),"
            " layers.Flatten(), layers.Dense(1)])"
        ),
        "Outer()",
    ],
)
def test_ids_that_arrive_as_floats_are_never_rounded(take, model):
    bench = take(f"""
        class Exact(layers.Embedding):
            def call(self, ids):
                tf.debugging.assert_equal(tf.cast(ids, tf.int32), 4097)
                return super().call(ids)
        class Outer(keras.Model):
            def __init__(self):
                super().__init__()
                self.out, self.flat, self.embed = layers.Dense(1), layers.Flatten(), Exact(5000, 2)
            def call(self, ids):
                return self.out(tf.reduce_sum(self.embed(self.flat(ids)), axis=1))
        model = {model}
        model.compile("sgd", "mse")
        model.fit(np.full((64, 2, 2), 4097.0), y[:64])
    """)
    assert helpers.good_burst(bench, precision="bf16").effective.precision == "mixed_bfloat16"


@pytest.mark.parametrize(
    ("code", "knobs"), [(WITHOUT_XLA, {"xla": False, **FOR_PIPELINES}), (ARRAYS, WITH_XLA)]
)
@pytest.mark.quick
def test_xla(spied, code, knobs):
    trial, seen = spied(code, **knobs)
    assert seen("hidden")[-1]["xla"] is trial.effective.xla is knobs["xla"]


def test_mirrored_splits_the_batch_and_is_labelled(spied):
    trial, seen = spied(
        "model.fit(rows.batch(32))", strategy="mirrored", xla=True, steps_per_execution=4
    )
    assert (2, 16) in {(trace["replicas"], trace["rows"]) for trace in seen("hidden")}
    assert (trial.effective.replicas, trial.effective.batch_size, trial.effective.xla) == (
        2,
        32,
        False,
    )
    assert trial.provenance == "emulated"
    assert "share the same cores" in trial.notes[0]
    assert trial.ignored.keys() == {"xla"}


@pytest.mark.quick
def test_process_knobs_and_fused_steps(spied):
    trial, seen = spied(ARRAYS, **OF_THE_PROCESS)
    assert (seen("hidden")[-1]["threads"], seen("fused")[-1]) == (1, 4)
    assert OF_THE_PROCESS.items() <= trial.effective.to_dict().items()
    assert trial.effective.batch_size == 32
    assert trial.peak_device_memory is None


def test_the_pooled_allocator_is_off_unless_asked_for(spied):
    trial, _ = spied(ARRAYS, **IN_FLOAT16)
    assert trial.effective.allocator == "system"


@pytest.mark.parametrize(
    "data", ["rows.take(64).map(load, {}).batch(16)", "rows.take(64).batch(2).map(load, {})"]
)
def test_parallel_map_wherever_the_map_stands(tmp_path, monkeypatch, data):
    log = tmp_path / "seen"
    monkeypatch.setattr(sys, "argv", ["train.py", str(log)])

    def most_at_once(own, wanted):
        script = helpers.script(tmp_path, f"{SPY}{READS}model.fit({data.format(own)})")
        setup = applied(script, parallel_map=wanted)
        assert read_back(setup, "parallel_map") == wanted
        log.write_text("")
        list(build(setup.pipeline))
        return max(notes_in(log)("at_once"))

    assert 2 < most_at_once(own=None, wanted=6) <= 6
    assert most_at_once(own=6, wanted=1) == 1


@pytest.mark.parametrize(("prefetch", "least", "most"), [(0, 0, 0), (4, 3, 5)])
def test_prefetch_reads_ahead_of_the_model(spied, prefetch, least, most):
    code = """
def wait(batch):
    time.sleep(0.03)
    note(ahead=int(np.loadtxt(sys.argv[1] + ".last")) - int(batch[0, 0]))
    return batch
def tell(batch):
    np.savetxt(sys.argv[1] + ".new", batch[0, :1])
    os.replace(sys.argv[1] + ".new", sys.argv[1] + ".last")
    return batch
through = lambda f: lambda t: tf.ensure_shape(tf.numpy_function(f, [t], tf.float32), [None, 4])
numbered = tf.data.Dataset.range(1000, output_type=tf.float32)
numbered = numbered.map(lambda i: (through(tell)(tf.fill((2, 4), i)), [1.0, 1.0]))
model = small(keras.Input((4,)), layers.Lambda(through(wait), output_shape=(4,)))
model.fit(numbered.prefetch(20))
"""
    trial, seen = spied(code, prefetch=prefetch, parallel_map=1)
    assert least <= max(seen("ahead")) <= most
    assert trial.effective.prefetch == prefetch


def test_cache_ends_the_reading_after_one_epoch(spied):
    code = READS + "model.fit(rows.take(32).shuffle(32).map(load).batch(8))"
    trial, seen = spied(code, cache=True)
    assert trial.effective.cache
    assert trial.provenance == "measured"
    assert trial.first_epoch_throughput < 500 < trial.throughput  # a read takes 2 ms
    assert max(seen("reads")) < 400


def test_a_cache_of_a_long_epoch_is_extrapolated(take, monkeypatch):
    monkeypatch.setattr(memory, "total", lambda: 10**9)
    bench = take("""
        def read(i):
            time.sleep(0.002)
            return np.ones(25_000, "float32")
        data = tf.data.Dataset.range(10_000).shuffle(10_000)
        def load(i):
            return tf.ensure_shape(tf.numpy_function(read, [i], tf.float32), [25_000]), 1.0
        data = data.map(load)
        small(keras.Input((25_000,))).fit(data.batch(8))
    """)
    cached, plain = helpers.good_burst(bench, cache=True), helpers.good_burst(bench)
    assert (cached.provenance, plain.provenance) == ("extrapolated", "measured")
    assert "of 10,000 elements" in cached.notes[0]
    assert "would not fit" in cached.notes[-1]
    assert cached.peak_host_memory - plain.peak_host_memory == pytest.approx(1e9, rel=0.15)
    assert cached.first_epoch_throughput < 500


@pytest.mark.parametrize(
    "pipeline",
    [
        "map(load).batch(4).prefetch(64)",
        "map(load).shuffle(2000).batch(4)",
        "map(load).shuffle(1500).batch(4).prefetch(2)",
    ],
)
def test_full_buffers_never_beat_the_reads(take, pipeline):
    bench = take(f"""
        read = lambda row: time.sleep(0.005) or row
        def load(row, label):
            return tf.ensure_shape(tf.numpy_function(read, [row], tf.float32), [4]), label
        small().fit(rows.repeat(8).take(2000).{pipeline})
    """)
    # The reads allow no more, on any machine.
    assert bench.compare(effort=0.5).baseline.throughput < 200 * 1.1


@pytest.mark.quick
def test_knobs_that_cannot_act_on_arrays_say_so(spied):
    trial, _ = spied(WITHOUT_XLA, xla=False, **FOR_PIPELINES)
    assert trial.ignored.keys() == {"prefetch", "parallel_map", "cache"}


def test_peak_memory_rises_with_the_batch_and_large_arrays_are_shared(take, spied):
    bench = take("""
        big = np.zeros((40_000, 1000), "float32")
        small(keras.Input((1000,)), layers.RepeatVector(16), layers.GlobalMaxPooling1D()).fit(
            tf.data.Dataset.from_tensor_slices((big, np.zeros(40_000))).batch(8)
        )
    """)
    low, high = (helpers.good_burst(bench, batch_size=size) for size in (8, 4096))
    assert high.peak_host_memory - low.peak_host_memory > 4096 * 16 * 4000
    assert "share the large arrays" in low.notes[0]
    small, _ = spied(WITHOUT_XLA, xla=False, **FOR_PIPELINES)
    assert low.peak_host_memory - small.peak_host_memory < 1.5 * 160e6  # the arrays once, not twice


def test_the_users_things_are_unchanged(tmp_path):
    import keras
    import numpy as np
    import tensorflow as tf

    x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
    model = keras.Sequential(
        [
            keras.Input((4,)),
            keras.layers.Dense(4),
            keras.layers.BatchNormalization(),
            keras.layers.Dense(4),
        ]
    )
    model.compile("adam", "mse")
    model.train_on_batch(x, x)
    data = tf.data.Dataset.from_tensor_slices((x, x)).cache(str(tmp_path / "cache")).batch(8)
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "m.keras"),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
    ]

    def state():
        values = [
            variable.numpy().tobytes()
            for variable in (*model.variables, *model.optimizer.variables)
        ]
        policies = [layer.dtype_policy.name for layer in model.layers]
        settings = (
            model.optimizer,
            model.jit_compile,
            model.steps_per_execution,
            model.train_function,
        )
        return (
            values,
            policies,
            settings,
            keras.config.dtype_policy().name,
            np.random.get_state()[1].tobytes(),
        )

    before = state()
    with wb.Workbench(model, data, epochs=5, callbacks=callbacks, validation_data=data) as bench:
        helpers.good_burst(bench, precision="fp16", xla=True, steps_per_execution=2, batch_size=16)
        assert bench.compare(effort=helpers.QUICK).baseline.status == "ok"
        assert bench.model is model
    assert state() == before
    assert list(tmp_path.iterdir()) == []


def test_precision_says_so_when_the_step_cannot_be_traced(take):
    bench = take("""
        class Eager(keras.Model):
            def __init__(self):
                super().__init__()
                self.hidden, self.out = layers.Dense(8), layers.Dense(1)
            def call(self, x):
                return self.out(self.hidden(x * float(x.numpy().std())))
        model = Eager()
        model(tf.constant(x))
        model.compile("sgd", "mse", run_eagerly=True)
        model.fit(x, y)
    """)
    trial = helpers.good_burst(bench, precision="bf16")
    assert trial.effective.precision == "float32"
    assert "cannot be traced" in trial.ignored["precision"]
    assert "has no attribute 'numpy'" in trial.ignored["precision"]
