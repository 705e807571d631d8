"""The variants' turns, and the latencies and throughputs that come of them."""

import math
from statistics import median
from typing import Any

from workbench.measure import statistics
from workbench.protocol.messages import Turn
from workbench.questions.compress.calls import CallTimes
from workbench.results.trial import verdict_on

# Many short turns, since a machine's speed can change by half within a second.
ROUNDS = 40
_SLOW_TURN, _SLOW_EVERY = 0.1, 5


class Timings:
    def __init__(self, in_bursts: bool = False) -> None:
        self._least_spread = statistics.least_spread(in_bursts)
        self._calls: dict[str, dict[int, CallTimes]] = {}  # by variant and round

    def is_due(self, name: str, round_: int) -> bool:
        """Whether to time this variant in this round. A slow variant skips most rounds."""
        first = self._calls.get(name, {}).get(0)
        return (
            not first
            or round_ % _SLOW_EVERY == 0
            or sum(first.latencies) + first.batches.seconds < _SLOW_TURN
        )

    def add(self, name: str, round_: int, calls: CallTimes) -> None:
        self._calls.setdefault(name, {})[round_] = calls

    def forget(self, name: str) -> None:
        self._calls.pop(name, None)

    def fields(self, name: str, unchanged: str | None) -> dict[str, Any]:
        """The timing fields of a Variant.

        `unchanged` names the uncompressed variant in the same runtime.
        """
        if not (turns := self._calls.get(name, {}).values()):
            return {}
        latencies = sorted(seconds for turn in turns for seconds in turn.latencies)
        rate = statistics.throughput(list(self._medians(name).values()))
        batched = statistics.throughput([turn.batches for turn in turns])
        fields: dict[str, Any] = {
            "latency": 1 / rate.value,
            "latency_interval": rate.interval and (1 / rate.interval[1], 1 / rate.interval[0]),
            "latency_p95": max(1 / rate.value, latencies[math.ceil(0.95 * len(latencies)) - 1]),
            "throughput": batched.value,
            "throughput_interval": batched.interval,
        }
        if speedup := self._ratio(name, "tf_function"):
            fields |= {"speedup": speedup.value, "interval": speedup.interval}
        if unchanged and (ratio := self._ratio(name, unchanged)):
            fields["against_unchanged"] = verdict_on(ratio.interval)
        return fields

    def _medians(self, name: str) -> dict[int, Turn]:
        return {
            round_: Turn(1, median(turn.latencies))
            for round_, turn in self._calls.get(name, {}).items()
        }

    def _ratio(self, name: str, other: str) -> statistics.Measurement | None:
        new, old = self._medians(name), self._medians(other)
        pairs = [(old[round_], new[round_]) for round_ in new if round_ in old]
        return (
            statistics.speedup([pairs], 0.05, self._least_spread)
            if pairs and name != other
            else None
        )
