import pytest

import workbench as wb
from tests import helpers
from workbench.config.replication import replication

SPIED = """
    def load(a, b):
        def note(a):
            with open(f"{sys.argv[1]}/{os.getpid()}", "a") as file:
                print(float(a[0]), file=file)
            return a
        return tf.ensure_shape(tf.numpy_function(note, [a], tf.float32), [4]), b
    small().fit(rows.shuffle(256).map(load).batch(16), epochs=1)
"""


@pytest.fixture(scope="module")
def alone(plain_script):
    with helpers.from_shared_snapshot(plain_script) as bench:
        return helpers.good_burst(bench)


@pytest.mark.parametrize(
    ("knobs", "ignored"),
    helpers.long_except(
        [
            (
                {
                    "strategy": "multi_worker",
                    "precision": "mixed_bfloat16",
                    "accumulate": 2,
                    "steps_per_execution": 4,
                },
                [],
            ),
            (
                {
                    "strategy": "parameter_server",
                    "accumulate": 2,
                    "steps_per_execution": 4,
                    "xla": True,
                },
                ["xla"],
            ),
            (
                {
                    "strategy": "coded",
                    "replicas": 3,
                    "redundancy": 2,
                    "cache": True,
                    "pins": "dense@CPU:1",
                },
                ["pins"],
            ),
        ],
        0,
    ),
    ids=str,
)
def test_a_burst_reads_back_its_knobs_and_ends_every_process(plain, alone, knobs, ignored):
    trial = helpers.good_burst(plain, **knobs)
    assert list(trial.ignored) == ignored
    assert all(
        getattr(trial.effective, name) == value
        for name, value in knobs.items()
        if name not in ignored
    )
    assert (trial.effective.batch_size, trial.provenance) == (16, "emulated")
    assert trial.peak_host_memory > 1.5 * alone.peak_host_memory
    assert (trial.staleness is not None) == (knobs["strategy"] == "parameter_server")
    assert helpers.eventually(lambda: not helpers.live_workers(recursive=True))


def test_each_worker_loads_its_own_rows_and_no_others(real_files, take, tmp_path):
    (seen := tmp_path / "seen").mkdir()
    take(SPIED, args=[seen]).fit(wb.Config(strategy="multi_worker"))
    one, other = (path.read_text().split() for path in seen.iterdir())
    assert (len(one), len(other), len({*one, *other})) == (128, 128, 256)


def test_an_error_in_another_worker_is_reported_and_nothing_hangs(take):
    bench = take("""
        def load(a, b):
            def read(a):
                if os.getpid() != os.getpgrp():
                    raise OSError("the disk of this worker is gone")
                return a
            return tf.ensure_shape(tf.numpy_function(read, [a], tf.float32), [4]), b
        small().fit(rows.map(load).batch(16))
    """)
    trial = helpers.burst(bench, strategy="multi_worker")
    assert (trial.status, "the disk of this worker is gone" in trial.message) == ("failed", True), (
        trial.message
    )


@pytest.mark.long
def test_other_questions_take_these_strategies(plain):
    config = wb.Config(strategy="multi_worker", accumulate=2)
    assert any("one device" in note for note in plain.debug(config, budget=1).notes)
    code = plain.code(config)
    assert ".fit(workbench.Config(strategy='multi_worker', accumulate=2))" in code
    assert "+import workbench" in code
    check = plain.check(wb.Config(strategy="multi_worker"), seeds=2, epochs=1)
    assert (check.verdict, check.candidate_loss) == (
        "learns",
        pytest.approx(check.baseline_loss, rel=1e-3),
    ), check


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
@pytest.mark.long
def test_check_evaluates_a_mirrored_model_before_its_first_step(take, library):
    bench = take(f"""
        import {library} as keras
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "sigmoid")])
        model.compile("sgd", "binary_crossentropy", metrics=["accuracy"])
        model.fit(x, y, validation_data=(x, y))
    """)
    check = bench.check(wb.Config(strategy="mirrored"), seeds=2, epochs=1)
    assert check.status == "ok", check.message
    assert check.candidate_loss == pytest.approx(check.baseline_loss, rel=0.05)


@pytest.mark.parametrize(
    ("knobs", "expected"),
    [
        ({}, (3, 2)),
        ({"redundancy": 3}, (4, 3)),
        ({"replicas": 2}, (2, 1)),
        ({"replicas": 6}, (6, 2)),
    ],
)
@pytest.mark.quick
def test_defaults_of_coded(knobs, expected):
    asked = replication(wb.Config(strategy="coded", **knobs))
    assert (asked.replicas, asked.redundancy) == expected


@pytest.mark.quick
def test_bad_arguments(plain):
    for call, words in [
        (
            lambda: plain.compare(wb.Config(strategy="coded", replicas=4, redundancy=2)),
            "redundancy=1 or 3",
        ),
        (lambda: plain.compare(wb.Config(strategy="coded", replicas=1)), "2 replicas or more"),
        (lambda: plain.compare(wb.Config(strategy="multi_worker", replicas=1024)), "real cluster"),
        (lambda: plain.scale([1, 1024]), "predict"),
        (lambda: plain.scale([0]), "1 or more"),
        (lambda: plain.scale(link_mbps=-1), "above 0"),
        (lambda: plain.scale(schemes=["codde"]), "Did you mean 'coded'"),
        (lambda: plain.placement(pins="dense"), "conv@CPU:0"),
        (lambda: plain.fit(wb.Config(initializer="he_normal")), "discard the weights"),
        (lambda: plain.fit(epochs=0), "1 or more"),
        (lambda: plain.fit(checkpoint_every=5), "needs a folder"),
        (lambda: plain.fit(checkpoint=__file__), "cannot be written"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    assert (plain.results, helpers.live_workers()) == ([], [])
