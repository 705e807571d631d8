"""A worker feeds the model the very batches that the patched script does."""

import numpy as np
import pytest
import tensorflow as tf

from tests import helpers
from tests.worker.rewrites.models import FROZEN, PADDED
from tests.worker.safety.trying import applied, code_for
from workbench.capture.building import build
from workbench.capture.faults import is_internal
from workbench.worker.restored import Restored
from workbench.worker.rewrites import features

ON_FROZEN = FROZEN + "model = on(frozen(layers.Dense(8)))\n"


def labels_in(dataset):
    return np.concatenate([batch[1] for batch in dataset]).tolist()


def test_trimmed_arrays_are_shuffled_with_the_seed_of_the_patch(tmp_path):
    body = PADDED.replace("keras.utils.set_random_seed", "np.random.seed")
    body += "small(words(), layers.GlobalAveragePooling1D()).fit(ids, np.arange(96) / 128)"
    script = helpers.script(tmp_path, body)
    assert ".shuffle(len(examples), seed=0).batch(32)" in code_for(script, trim_padding=True)
    pipeline = applied(script, trim_padding=True).pipeline
    pasted = tf.data.Dataset.from_tensor_slices((np.zeros(96), np.arange(96) / 128))
    assert labels_in(build(pipeline)) == labels_in(pasted.shuffle(96, seed=0).batch(32))


def test_a_training_on_features_keeps_the_order_of_a_seeded_shuffle(tmp_path, monkeypatch):
    monkeypatch.setattr(Restored, "needs_all_data", True)
    data = "tf.data.Dataset.from_tensor_slices((x, x[:, 0])).shuffle(50, seed=3).repeat().batch(16)"
    body = ON_FROZEN.replace("keras.utils.set_random_seed(0)", "")
    body += f"model.fit({data}, steps_per_epoch=16)"
    setup = applied(helpers.script(tmp_path, body), precompute=True)
    original, rewritten = (build(each["x"]) for each in (setup.own_arguments, setup.arguments))
    assert features.KEY in rewritten.element_spec[0]
    assert labels_in(rewritten.take(32)) == labels_in(original.take(32))


@pytest.mark.parametrize("data", ["x, y, batch_size=4", "rows.batch(4)"])
def test_a_burst_computes_a_sample_of_features_and_scales_up(tmp_path, monkeypatch, data):
    monkeypatch.setattr(features, "_SAMPLE_SECONDS", 0)
    setup = applied(helpers.script(tmp_path, f"{ON_FROZEN}model.fit({data})"), precompute=True)
    assert "computed for 48 of 256 examples" in setup.readback.notes[-1]
    assert setup.readback.extra_buffer_memory >= (256 - 48) * 8 * 4
    assert setup.readback.preparing > 0
    assert len(labels_in(setup.quick_batches())) == 256


def test_data_that_fails_under_precompute_is_no_bug_of_ours(tmp_path, monkeypatch):
    monkeypatch.setattr(features, "why_examples_vary", lambda *_: None)  # its sample may miss a row
    monkeypatch.setattr("workbench.worker.validation.spread.across", lambda stage, _: stage)
    body = """
x[200] = np.nan
rows = tf.data.Dataset.from_tensor_slices((x, y))
model.fit(rows.map(lambda a, b: (tf.debugging.check_numerics(a, "a bad row"), b)).batch(16))
"""
    with pytest.raises(tf.errors.InvalidArgumentError, match="a bad row") as caught:
        applied(helpers.script(tmp_path, ON_FROZEN + body), precompute=True)
    assert not is_internal(caught.value)
