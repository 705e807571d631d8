import dataclasses
import json

import numpy as np
import pytest

from tests import helpers
from workbench import Config
from workbench.config import parse_config, specs
from workbench.config.knobs import KNOBS, knobs_that_save, knobs_with
from workbench.config.traits import Trait
from workbench.config.tuning import Circumstances
from workbench.config.values import memory_size, read_argument

pytestmark = pytest.mark.quick


def test_fields_and_declarations_agree():
    assert [field.name for field in dataclasses.fields(Config)] == list(KNOBS)
    for knob in KNOBS.values():
        assert [knob.read(choice) for choice in knob.choices] == list(knob.choices)


def test_frozen_hashable_and_fit_for_json():
    config = Config(
        batch_size=np.int64(64), xla=np.True_, prefetch=-1, precision="BF16", device="/gpu:1"
    )
    plain = {
        "batch_size": 64,
        "precision": "mixed_bfloat16",
        "prefetch": "auto",
        "xla": True,
        "device": "GPU:1",
    }
    assert json.loads(json.dumps(config.to_dict())) == plain
    assert {config} == {Config(**plain)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.xla = False


@pytest.mark.parametrize(
    ("text", "knobs"),
    [
        ("batch-size=64, XLA=True", {"batch_size": 64, "xla": True}),
        ("Batch Size = 64 xla=off;", {"batch_size": 64, "xla": False}),
        (
            "precision='fp16',prefetch=tf.data.AUTOTUNE",
            {"precision": "mixed_float16", "prefetch": "auto"},
        ),
        (
            "bf16, cache, mirrored",
            {"precision": "mixed_bfloat16", "cache": True, "strategy": "mirrored"},
        ),
        (
            "optimizer=AdamW, lr=1e-3, initializer=He",
            {"optimizer": "adamw", "learning_rate": 0.001, "initializer": "he_normal"},
        ),
        (
            "lr=CosineDecay(initial_learning_rate=0.1, decay_steps=9), xla",
            {
                "xla": True,
                "learning_rate": {
                    "class_name": "CosineDecay",
                    "config": {"initial_learning_rate": 0.1, "decay_steps": 9},
                },
            },
        ),
        (
            "jit_compile=1,num_parallel_calls=off,prefetch=off",
            {"xla": True, "parallel_map": 1, "prefetch": 0},
        ),
    ],
)
def test_what_people_type(text, knobs):
    assert parse_config(text).to_dict() == knobs


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda: Config(batch_size=0),
            ValueError,
            "batch_size must be a whole number, 1 or more, but got 0",
        ),
        (lambda: Config(batch_size=1.5), ValueError, "whole number"),
        (lambda: Config(batch_size=float("nan")), ValueError, "whole number"),
        (lambda: Config(batch_size=True), TypeError, "whole number"),
        (lambda: Config(batch_size=[32, 64]), TypeError, "whole number"),
        (lambda: Config(batchsize=8), TypeError, "Did you mean 'batch_size'"),
        (lambda: Config(jit_compile=True), TypeError, "Did you mean 'xla'"),
        (lambda: Config(8), TypeError, "by name"),
        (lambda: Config(precision="mixed_flaot16"), ValueError, "Did you mean 'mixed_float16'"),
        (lambda: Config(parallel_map=0), ValueError, r"1 \(off\) or more"),
        (lambda: Config(xla="maybe"), ValueError, "True or False"),
        (lambda: Config(optimizer="lamp"), ValueError, "Did you mean 'lamb'"),
        (lambda: Config(learning_rate=-1), ValueError, "above 0, or a Keras schedule"),
        (lambda: Config(learning_rate=lambda: 1), TypeError, "above 0, or a Keras schedule"),
        (lambda: parse_config("lr=CosineDecay(0.1, 9)"), ValueError, "named arguments"),
        (lambda: parse_config("prefech=2"), ValueError, "Did you mean 'prefetch'"),
        (lambda: parse_config("batch_size=32,64"), ValueError, "one value"),
        (lambda: parse_config("xla=1,xla=0"), ValueError, "twice"),
        (lambda: parse_config("threads"), ValueError, "needs a value"),
        (lambda: parse_config(" "), ValueError, "empty"),
        (lambda: read_argument("max_memory", memory_size, "4"), ValueError, "with its unit"),
        (lambda: read_argument("max_memory", memory_size, "1,5 GB"), ValueError, "with its unit"),
    ],
)
def test_bad_values(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("4 gb", 4e9),
        ("4GiB", 4 * 2**30),
        ("1.5G", 1.5e9),
        (" 512 MiB ", 2**29),
        (np.int64(10**9), 1e9),
        (2e9, 2e9),
    ],
)
def test_memory_sizes(typed, size):
    assert memory_size(typed) == size


def test_keras_objects_are_kept_as_specs():
    import keras

    def made():
        schedule = keras.optimizers.schedules.CosineDecay(
            0.0, 100, warmup_target=0.1, warmup_steps=10
        )
        optimizer = keras.optimizers.Lamb(0.01)
        return Config(
            optimizer=optimizer, learning_rate=schedule, initializer=keras.initializers.HeNormal()
        )

    config = made()
    assert {config} == {made()} == {Config(**json.loads(json.dumps(config.to_dict())))}
    assert (config.learning_rate["config"]["warmup_steps"], str(config.optimizer)) == (
        10,
        "Lamb(0.01)",
    )
    with pytest.raises(TypeError, match="frozen"):
        config.optimizer["class_name"] = "SGD"
    with pytest.raises(ValueError, match="get_config"):
        Config(learning_rate=type("Own", (keras.optimizers.schedules.LearningRateSchedule,), {})())
    homes = {keras.optimizers: specs.OPTIMIZERS, keras.optimizers.schedules: specs.SCHEDULES}
    homes[keras.initializers] = specs.INITIALIZERS
    assert [name for home, names in homes.items() for name in names if not hasattr(home, name)] in (
        [[], ["ScheduleFreeAdamW"], ["Muon", "ScheduleFreeAdamW"]] if helpers.OLDER_KERAS else [[]]
    )


def circumstances(**changes):
    usual = {"cores": 8, "gpus": 0, "written": {}, "model_seconds": 0.01, "whole_steps": None}
    return Circumstances(**usual | changes)


@pytest.mark.parametrize(
    ("knob", "changes", "tried"),
    [
        ("xla", {}, [False, True]),
        ("recompute", {}, []),
        ("threads", {}, [4, 1]),
        ("threads", {"cores": 2}, [1]),
        ("processes", {"cores": 1}, []),
        ("allocator", {"gpus": 1}, []),
        ("steps_per_execution", {}, [8, 32]),
        ("steps_per_execution", {"whole_steps": 50}, [10, 25]),
        ("steps_per_execution", {"written": {"steps_per_execution": 8}}, [32]),
        ("validation_batch_size", {"written": {"batch_size": 16}}, []),
        ("validation_batch_size", {"written": {"validation_batch_size": 32}}, [128]),
    ],
)
def test_the_values_that_tune_tries(knob, changes, tried):
    assert KNOBS[knob].values_to_try(circumstances(**changes)) == tried


def test_every_value_that_tune_tries_is_valid():
    for knob in KNOBS.values():
        tried = knob.values_to_try(circumstances())
        assert list(map(knob.read, tried)) == tried


def test_knobs_are_found_by_their_traits():
    assert knobs_with(Trait.VARIES_SHAPES | Trait.BOLD) == [
        "batch_size",
        "precision",
        "trim_padding",
    ]
    assert knobs_that_save("overhead") == ["steps_per_execution", "eager"]
