"""Where a knob can keep both its gain and the script's results, the patched script shows it."""

import dataclasses

import pytest

import workbench as wb
from tests import helpers
from tests.worker.rewrites.models import FROZEN
from tests.worker.safety.trying import case, patched, printed
from workbench.questions.tune.space import Space, read_knobs

SHORT = ("epochs=300", "epochs=3")
COUNTS = """
class Batches(keras.metrics.Sum):
    def update_state(self, *_, **__):
        super().update_state(1.0)
"""


def test_fused_steps_keep_the_updates_the_validation_and_later_calls(tmp_path):
    counted = (
        'model.compile("adam", "binary_crossentropy")',
        f'{COUNTS}model.compile("adam", "mse", metrics=[Batches()])',
    )
    later = 'print(model.history.history["val_sum"], len(model.predict(val, steps=5, verbose=0)))\n'
    later += "print(model.evaluate(val, steps=3, verbose=0)[1])\n"
    script = case(
        tmp_path, "steps_per_epoch", SHORT, counted, ('print("updates', later + 'print("updates')
    )
    patch = patched(script, steps_per_execution=128)
    assert "steps_per_execution=50" in patch.read_text()
    assert printed(patch) == "[5.0, 5.0, 5.0] 160\n3.0\nupdates: 150\n"


def test_tune_fuses_by_divisors_of_an_epoch(tmp_path):
    with wb.Workbench.from_script(case(tmp_path, "steps_per_epoch")) as bench:
        workload = bench._session.workload

    def tried(workload):
        return Space(workload, read_knobs("steps_per_execution"), workload.written, None).values[
            "steps_per_execution"
        ]

    assert tried(workload) == [10, 25]
    assert tried(dataclasses.replace(workload, whole_steps=None)) == [8, 32]


@pytest.mark.long
def test_without_other_calls_the_steps_are_fused_in_compile(tmp_path):
    patch = patched(case(tmp_path, "steps_per_epoch", SHORT), steps_per_execution=32)
    assert '"binary_crossentropy", steps_per_execution=25)' in patch.read_text()
    assert printed(patch) == "updates: 150\n"


@pytest.mark.long
def test_each_fold_keeps_its_own_number_of_updates(tmp_path):
    body = """
for steps in (16, 12):
    model = small()
    model.fit(rows.repeat().batch(4), steps_per_epoch=steps, verbose=0)
    print(int(model.optimizer.iterations))
"""
    assert printed(patched(helpers.script(tmp_path, body), steps_per_execution=8)) == "16\n12\n"


@pytest.mark.long
def test_larger_and_fused_validation_batches_cover_the_same_examples(tmp_path):
    body = """
keras.utils.set_random_seed(0)
held = rows.repeat().batch(8)
history = small().fit(rows.batch(8), validation_data=held, validation_steps=12, verbose=0)
print(np.round(history.history["val_loss"], 4))
"""
    script = helpers.script(tmp_path, body)
    assert printed(patched(script, steps_per_execution=8, validation_batch_size=32)) == printed(
        script
    )


def test_a_cache_stands_where_it_fills(tmp_path):
    assert printed(patched(case(tmp_path, "take_after_map"), cache=True)) == "loads: 400\n"


def test_the_history_is_the_whole_models(tmp_path):
    script = case(
        tmp_path, "model_history", ("print(", "assert model.history.model is model\nprint(")
    )
    assert len(eval(printed(patched(script, precompute=True)))) == 2


def test_features_are_shuffled_as_the_examples_were(tmp_path):
    script = case(tmp_path, "shuffle_seed")
    assert printed(patched(script, precompute=True)) == printed(script)


@pytest.mark.long
def test_a_callback_on_the_head_predicts_with_all_layers(tmp_path):
    body = """
class Look(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        print(self.model.predict(sample, verbose=0).round(4), len(self.model.get_weights()))
        self.model.stop_training = epoch == 1
on(frozen(layers.Dense(8))).fit(rows.shuffle(50).batch(16), epochs=9, callbacks=[Look()], verbose=0)
"""
    script = helpers.script(tmp_path, FROZEN + body)
    assert printed(patched(script, precompute=True)) == printed(script)


DRAWING = """
import random
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
def work(a):
    time.sleep(0.001 * (os.urandom(1)[0] % 2))  # so the processes take turns in no fixed order
    return a + np.float32({draw})
def through(a, b):
    return tf.ensure_shape(tf.numpy_function(work, [a], tf.float32), [4]), b
class Rows(keras.utils.PyDataset):
    def __len__(self):
        return 16
    def __getitem__(self, at):
        return work(x[at : at + 4] * 0), y[:4] * 0
class Noting(keras.Sequential):
    def train_step(self, data):
        tf.numpy_function(lambda a: seen.extend(np.unique(a[:, 0]).tolist()), [data[0]], [])
        return super().train_step(data)
seen, rows = [], tf.data.Dataset.from_tensor_slices((0 * x[:64], y[:64]))
model = Noting([keras.Input((4,)), layers.Dense(1)])
model.compile("sgd", "mse")
train = {data}
model.fit(train, epochs=2, verbose=0)
print(len(set(seen)), seen)
"""
DRAWS = {
    "whole batches": ("np.random.rand()", "rows.map(through).batch(16)", 128),
    "call by call": (
        "rng.random() + random.random()",
        "rows.map(lambda a, b: through(a + 1, b)).batch(16)",
        128,
    ),
    "a dataset": ("np.random.rand() + random.random()", "Rows()", 32),
}


@pytest.mark.parametrize("name", helpers.long_except(list(DRAWS), "whole batches"))
def test_a_seeded_script_repeats_its_draws_in_processes(tmp_path, name):
    draw, data, distinct = DRAWS[name]
    patch = patched(helpers.script(tmp_path, DRAWING.format(draw=draw, data=data)), processes=2)
    first = printed(patch)
    assert first.startswith(f"{distinct} [")
    assert printed(patch) == first


@pytest.mark.parametrize("options", helpers.long_except([", training=False", ""], 0))
def test_dropout_behind_the_frozen_part_stays_in_its_mode(tmp_path, options):
    body = f"""
        keras.utils.set_random_seed(0)
        base = keras.Sequential([keras.Input((4,)), layers.Dense(16)])
        base.trainable = False
        inputs = keras.Input((4,))
        hidden = layers.Dropout(0.5)(layers.Dense(8)(base(inputs{options})))
        model = keras.Model(inputs, layers.Dense(1)(hidden))
        model.compile("sgd", "mse")
        print(np.round(model.fit(x, y, epochs=2, shuffle=False, verbose=0).history["loss"], 4))
    """
    script = helpers.script(tmp_path, body)
    assert printed(patched(script, precompute=True)) == printed(script)
