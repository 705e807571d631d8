import dataclasses
import itertools
import random

import keras
import numpy as np
import pytest

import workbench as wb
from tests import helpers
from tests.worker.strategies.models import X, Y
from workbench.questions.compare.run import compare
from workbench.questions.placement import run
from workbench.questions.placement.calls import ReadPartitions
from workbench.questions.placement.run import _suggest, balanced_cuts


@pytest.fixture(scope="module")
def bench():
    widths = {"wide": 400, "heavy": 400, "narrow": 5, "widening": 400, "heavier": 400, "out": 1}
    model = keras.Sequential(
        [
            keras.Input((6,)),
            *(keras.layers.Dense(n, "tanh", name=name) for name, n in widths.items()),
        ]
    )
    model.compile("adam", "mse")
    with wb.Workbench(model, np.tile(X, (9, 1))[:512], np.tile(Y, 9)[:512], batch_size=256) as made:
        yield made


def graphs(bench, **knobs):
    """What `placement` reads, without its timing."""
    return helpers.run_context(bench, **knobs).ask(ReadPartitions())._asdict()


def test_pinned_layers_send_their_activations_and_gradients_and_nothing_else_of_size(
    bench, tmp_path, monkeypatch
):
    def compare_briefly(options, on_progress, _patience):
        return compare(dataclasses.replace(options, effort=helpers.QUICK), on_progress, 0)

    monkeypatch.setattr(run, "compare", compare_briefly)
    found = bench.placement(pins={"widening": "cpu:1", "heavier": "widening", "out": "CPU:1"})
    assert found.status == "ok", found.message
    first, second = found.devices
    assert (first.layers, second.layers) == (
        ["wide", "heavy", "narrow"],
        ["widening", "heavier", "out"],
    )
    # With Adam's two moments.
    assert sum(second.variables.values()) == 3 * 4 * (5 * 400 + 400 + 400 * 400 + 400 + 401)
    largest = {(t.source, t.target, t.bytes) for t in found.transfers[:2]}
    assert largest == {("CPU:0", "CPU:1", 256 * 5 * 4), ("CPU:1", "CPU:0", 256 * 5 * 4)}
    assert found.bytes_per_step < 20_000
    assert [trial.provenance for trial in found.trials if trial.speedup] == ["emulated"] * len(
        found.trials
    )
    assert set(found.suggestion.pins.values()) == {"CPU:1"}
    assert sum(found.suggested_shares.values()) == pytest.approx(1)
    assert found.suggested_bytes > 0
    assert wb.load(bench.save(tmp_path / "runs.json")).results == [found]
    assert {"operation", "variable", "send"} == set(found.to_frame()["kind"])
    assert found.plot().axes


@pytest.mark.quick
def test_one_device_has_no_transfers_and_a_missing_one_falls_back(bench):
    alone = graphs(bench)
    assert (
        [device.name for device in alone["devices"]],
        alone["transfers"],
        alone["fallbacks"],
    ) == (["CPU:0"], [], [])
    (fallback,) = graphs(bench, pins="heavy@GPU:7")["fallbacks"]
    assert (fallback.asked, fallback.given) == ("GPU:7", "CPU:0")
    assert any("heavy" in name for name in fallback.operations)


@pytest.mark.parametrize(
    "strategy", helpers.long_except(["mirrored", "multi_worker", "parameter_server"], "mirrored")
)
def test_a_strategy_moves_its_gradient(bench, strategy):
    found, gradient = graphs(bench, strategy=strategy), 4 * bench.model.count_params()
    assert sum(transfer.bytes or 0 for transfer in found["transfers"]) >= gradient
    if strategy == "multi_worker":
        assert [(t.collective, t.bytes) for t in found["transfers"]] == [
            ("CollectiveReduceV2", gradient + 4)
        ]
    if strategy == "parameter_server":
        assert [device.name for device in found["devices"] if device.variables] == ["ps 0 CPU:0"]


def test_a_pin_on_no_layer_says_so(bench):
    found = bench.placement(pins="haevy@CPU:1")
    assert (found.status, "Did you mean 'heavy'" in found.message) == ("failed", True)


@pytest.mark.quick
def test_the_reason_for_having_no_suggestion_is_the_real_one():
    class PicksItsInput(keras.Sequential):
        def train_step(self, data):
            return super().train_step((data[0][:, :3], data[1]))

    model = PicksItsInput([keras.Input((3,)), keras.layers.Dense(2), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with wb.Workbench(model, X, Y) as bench:
        context = helpers.run_context(bench)
        assert _suggest(context, wb.Config(), ["CPU:0", "CPU:1"]) == {}
    assert "no suggestion: the model cannot be called on a batch's inputs" in context.notes[-1]


@pytest.mark.quick
def test_cuts_are_balanced_and_cheap():
    assert balanced_cuts([5, 0.1, 0.1, 5], [100, 10, 100, 1], 2) == [2, 4]
    draw = random.Random(0)
    for _ in range(100):
        costs, parts = [draw.random() for _ in range(7)], draw.randint(2, 4)

        def heaviest(ends, costs=costs):
            return max(sum(costs[start:end]) for start, end in itertools.pairwise([0, *ends]))

        best = min(heaviest([*cuts, 7]) for cuts in itertools.combinations(range(1, 7), parts - 1))
        found = balanced_cuts(costs, [draw.randrange(100) for _ in costs], parts)
        assert (len(found), heaviest(found) <= best + 0.1 * sum(costs) / parts + 1e-9) == (
            parts,
            True,
        )
