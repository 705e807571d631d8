"""The variants' timing, on made-up turns."""

import pytest

from workbench.protocol.messages import Turn
from workbench.questions.compress.calls import CallTimes
from workbench.questions.compress.latency import ROUNDS, Timings


@pytest.mark.quick
def test_a_slow_variant_skips_rounds_and_is_compared_in_those_that_it_takes():
    timings = Timings()
    for round_ in range(ROUNDS):
        for name, seconds in {"tf_function": 0.001, "keras_predict": 0.05}.items():
            if timings.is_due(name, round_):
                drifted = seconds * (1 + round_ % 5)
                timings.turns[name][round_] = CallTimes([drifted] * 3, Turn(64, drifted))
    assert [len(turns) for turns in timings.turns.values()] == [ROUNDS, ROUNDS / 5]
    fields = timings.fields("keras_predict", unchanged="tf_function")
    assert (fields["latency"], fields["speedup"]) == pytest.approx((0.05, 1 / 50))
    assert fields["against_unchanged"] == "slower"
