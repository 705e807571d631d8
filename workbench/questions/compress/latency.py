"""The variants' turns, and the latencies and throughputs that come of them."""

import collections
import math
from statistics import median
from typing import Any

from workbench.measure import statistics
from workbench.protocol.messages import Turn
from workbench.questions.compress.calls import CallTimes
from workbench.results.trial import verdict_on

# Many short turns, since a machine's speed can change by half within a second.
ROUNDS = 40
_SLOW_TURN = 0.1  # seconds
_SLOW_EVERY = 5  # rounds


class Timings:
    def __init__(self, in_bursts: bool = False) -> None:
        self._least_spread = statistics.least_spread(in_bursts)
        # By variant and round.
        self.turns: dict[str, dict[int, CallTimes]] = collections.defaultdict(dict)

    def is_due(self, name: str, round_: int) -> bool:
        """Return whether to time this variant in this round. A slow variant skips most rounds."""
        if round_ % _SLOW_EVERY == 0:
            return True
        first = self.turns[name][0]
        return sum(first.latencies) + first.batches.seconds < _SLOW_TURN

    def fields(self, name: str, unchanged: str | None) -> dict[str, Any]:
        """Return the timing fields of a Variant.

        `unchanged` names the uncompressed variant in the same runtime.
        """
        turns = self.turns[name].values()
        if not turns:
            return {}
        latencies = sorted(seconds for turn in turns for seconds in turn.latencies)
        single = statistics.throughput(list(map(_median_call, turns)))
        batched = statistics.throughput([turn.batches for turn in turns])
        latency = 1 / single.value
        fields: dict[str, Any] = {
            "latency": latency,
            "latency_p95": max(latency, latencies[math.ceil(0.95 * len(latencies)) - 1]),
            "throughput": batched.value,
            "throughput_interval": batched.interval,
        }
        if single.interval:
            fields["latency_interval"] = (1 / single.interval[1], 1 / single.interval[0])
        if speedup := self._speedup(name, "tf_function"):
            fields |= {"speedup": speedup.value, "interval": speedup.interval}
        if unchanged and (speedup := self._speedup(name, unchanged)):
            fields["against_unchanged"] = verdict_on(speedup.interval)
        return fields

    def _speedup(self, name: str, other: str) -> statistics.Measurement | None:
        old = self.turns[other]
        pairs = [
            (_median_call(old[round_]), _median_call(new))
            for round_, new in self.turns[name].items()
            if round_ in old
        ]
        if name == other or not pairs:
            return None
        return statistics.speedup([pairs], 0.05, self._least_spread)


def _median_call(turn: CallTimes) -> Turn:
    return Turn(1, median(turn.latencies))
