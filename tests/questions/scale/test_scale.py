"""The schemes in real processes, against serial SGD in this one and against the formulas."""

import contextlib

import keras
import numpy as np
import pytest

import workbench as wb
from tests import helpers
from tests.worker.strategies.models import assert_same_weights
from workbench.config.schemes import NAMES, Scheme
from workbench.questions.scale.calls import StartCluster, TurnRequest
from workbench.questions.scale.record import Costs, ScalePoint, Scaling
from workbench.questions.scale.run import ScaleCluster
from workbench.questions.scale.view import section
from workbench.views import wording

X = np.random.default_rng(1).normal(size=(72, 6)).astype("float32")
Y = (X[:, 0] > 0).astype("float32")
SHARD, ROUNDS = 4, 3
# Multicast and unicast, in gradients, as they were worked out apart from this code.
LOADS = {
    (3, 2): {"coded": (1.5, 3), "presummed": (2, 3), "sync_server": (4, 6), "all_reduce": (4, 4)},
    (4, 1): {"coded": (4, 6), "presummed": (4, 6), "sync_server": (5, 8), "all_reduce": (6, 6)},
    (4, 3): {"coded": (4 / 3, 4), "presummed": (2, 4), "sync_server": (5, 8), "all_reduce": (6, 6)},
    (5, 4): {"coded": (1.25, 5), "presummed": (2, 5), "sync_server": (6, 10), "all_reduce": (8, 8)},
    (6, 2): {"coded": (3, 8), "presummed": (3, 7), "sync_server": (7, 12), "all_reduce": (10, 10)},
    (6, 5): {
        "coded": (1.2, 6),
        "presummed": (2, 6),
        "sync_server": (7, 12),
        "all_reduce": (10, 10),
    },
}


def model():
    # 60,000 weights: no scheme pads them, and headers are small beside them.
    sizes = [
        keras.layers.Dense(
            units, use_bias=False, kernel_initializer=keras.initializers.HeNormal(units)
        )
        for units in (100, 588, 1)
    ]
    made = keras.Sequential([keras.Input((6,)), *sizes])
    made.compile(keras.optimizers.SGD(0.001, momentum=0.9), "mse")
    return made


GRADIENT = 4 * (600 + 58_800 + 588)


def serial(workers):
    plain = model()
    plain.fit(
        X[: workers * SHARD * ROUNDS],
        Y[: workers * SHARD * ROUNDS],
        workers * SHARD,
        shuffle=False,
        verbose=0,
    )
    return plain.get_weights()


@pytest.fixture(scope="module")
def bench():
    with wb.Workbench(model(), X, Y, batch_size=SHARD, shuffle=False) as made:
        yield made


@pytest.fixture(scope="module")
def six(bench):
    config = wb.Config(strategy="multi_worker", threads=1)
    with contextlib.closing(
        ScaleCluster(helpers.run_context(bench), StartCluster(6, 100), config)
    ) as cluster:
        yield cluster, serial(6)


@pytest.mark.parametrize(("size", "loads"), LOADS.items())
@pytest.mark.quick
def test_the_formulas(size, loads):
    for name, load in loads.items():
        scheme = Scheme.of(name, *size)
        assert (scheme.load("multicast"), scheme.load("unicast")) == pytest.approx(load)


@pytest.mark.parametrize(
    ("name", "redundancy"),
    [
        ("all_reduce", 2),
        ("sync_server", 2),
        ("presummed", 2),
        ("coded", 2),
        ("coded", 5),
        ("presummed", 5),
    ],
)
@pytest.mark.long
def test_the_update_is_that_of_serial_sgd_and_the_bytes_are_the_formulas(six, name, redundancy):
    cluster, expected = six
    request = TurnRequest(Scheme.of(name, 6, redundancy), ROUNDS, from_start=True, weights=True)
    cluster.take_turn(request)  # the first one also opens the connections
    result = cluster.take_turn(request)
    assert_same_weights(result.weights, expected)
    gradient = GRADIENT + -GRADIENT % (4 * 6 * redundancy) * (name == "coded")
    multicast, unicast = (load * gradient for load in LOADS[6, redundancy][name])
    slack = 24 * (name == "sync_server")  # the round's number travels with the weights
    assert (result.multicast_bytes, result.unicast_bytes) == pytest.approx(
        (multicast, unicast), abs=slack
    )
    assert 1 <= result.wire_bytes / result.unicast_bytes < 1.1  # what the system itself counted


@pytest.mark.long
def test_the_tolerant_scheme_does_without_a_straggler_and_still_takes_every_shard(six):
    cluster, expected = six
    tolerant = Scheme.of("tolerant", 6, 2)
    cluster.take_turn(TurnRequest(tolerant, 1))
    result = cluster.take_turn(
        TurnRequest(tolerant, ROUNDS, straggler=6, from_start=True, weights=True)
    )
    assert_same_weights(result.weights, expected)
    # The straggler answered once, and not in each round.
    assert result.unicast_bytes < 11 * GRADIENT


@pytest.mark.long
def test_the_asynchronous_server_has_stale_gradients(six):
    result = six[0].take_turn(TurnRequest(Scheme.of("async_server", 6), ROUNDS, from_start=True))
    assert result.turn.examples == 6 * SHARD * ROUNDS
    assert 2.5 <= result.staleness <= 5
    assert result.unicast_bytes == pytest.approx(12 * GRADIENT, rel=1e-3)
    # Whose checksums need equal weights.
    assert six[0].take_turn(TurnRequest(Scheme.of("coded", 6, 2), 1)).rounds == 1


def test_scale_over_an_emulated_link(bench, tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.questions.scale.run._TURNS", 3)
    monkeypatch.setattr("workbench.questions.scale.run._TURN_SECONDS", 0.01)
    scaling = bench.scale(
        [1, 3], link_mbps=80, schemes=["all_reduce", "coded", "tolerant"], redundancy=2
    )
    assert scaling.status == "ok", scaling.message
    alone, ring, coded = scaling.points
    assert [(p.scheme, p.replicas, p.redundancy) for p in (ring, coded)] == [
        ("all_reduce", 3, 1),
        ("coded", 3, 2),
    ]
    assert (alone.speedup, scaling.costs.gradient_bytes) == (1, GRADIENT)
    for point, load in ((ring, 4), (coded, 1.5)):
        assert point.bytes_per_step == pytest.approx(load * GRADIENT)
        # No quicker than the link allows.
        assert min(point.step, point.predicted_step) > load * GRADIENT / 1e7
        assert point.efficiency == point.speedup / 3
    said = str(scaling)
    assert "emulated 80 Mbit/s multicast" in said
    assert "cannot form teams of 2" in said
    assert "Predicted examples/s of 1,024 workers" in said
    assert ("share this machine's" in said) == (scaling.machine.cores < 3)
    assert wb.load(bench.save(tmp_path / "runs.json")).results == [scaling]
    assert len(scaling.plot().axes) == 4


@pytest.mark.parametrize(
    ("asked", "predicted", "remark"),
    [(7, 7, ""), (2, 3, "For r = 3, since 1,024 cannot have r = 2.")],
)
@pytest.mark.quick
def test_the_tables_predict_for_the_redundancy_that_was_asked_for(asked, predicted, remark):
    scaling = Scaling(
        config=wb.Config(),
        snapshot=helpers.SNAPSHOT,
        machine=helpers.MACHINE,
        started="",
        seconds=1,
        redundancy=asked,
        points=[ScalePoint(scheme="all_reduce", replicas=1, throughput=3200, speedup=1)],
        costs=Costs(batch_size=32, gradient_seconds=0.01, update_seconds=0, gradient_bytes=10**6),
    )
    table = section(scaling).tables[-1]
    row = NAMES.index("coded")
    expected = scaling.predict("coded", 1024, 100, "multicast", predicted)
    assert (table.rows[row][1], table.remarks[row]) == (wording.rate(expected), remark)


@pytest.mark.quick
def test_predictions_follow_the_derivation():
    """Coding beats sending whole gradients on a shared medium while r·C < K·G/B."""
    costs = Costs(batch_size=32, gradient_seconds=0.01, update_seconds=0, gradient_bytes=10**6)
    coded, server = Scheme.of("coded", 6, 2), Scheme.of("sync_server", 6)
    assert costs.step(coded, 80, "multicast") == pytest.approx(2 * 0.01 + 3 * 0.1)
    assert costs.step(coded, 80, "multicast") < costs.step(server, 80, "multicast")
    assert costs.step(coded, 80_000, "multicast") > costs.step(server, 80_000, "multicast")
    assert costs.step(Scheme.of("all_reduce", 1024), 8_000, "switched") == pytest.approx(
        0.012, rel=0.01
    )
    for name in NAMES:
        scheme = Scheme.of(name, 12)
        own = sorted(scheme.shards(worker)[-1] for worker in range(12))
        assert (own, len(set(scheme.shards(5)))) == (list(range(12)), scheme.redundancy)
