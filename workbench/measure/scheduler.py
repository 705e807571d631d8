"""`TurnScheduler`: candidates take turns in random order, so that the machine's drift affects all alike."""

import random
from collections.abc import Callable, Sequence

from workbench.measure import statistics
from workbench.measure.candidate import Candidate
from workbench.protocol.messages import Turn
from workbench.runner import quiet

MOST_AT_ONCE = 6  # the most candidates whose workers are alive at the same time
_BUSY_SHARE = 0.2


class BusyMachine(str):
    """The warning about other programs. Its figure differs each time, and an answer keeps only the latest."""


class TurnScheduler:
    def __init__(self, on_activity: Callable[[str], None]) -> None:
        self.load = quiet.LoadMeter()
        self._on_activity = on_activity
        self._rounds: list[dict[Candidate, Turn]] = []
        self._order = random.Random()  # the user's seed must neither move nor fix the order

    def start(self, candidates: Sequence[Candidate], fresh: bool = False, alone: bool = False) -> None:
        """Bring each candidate to its first turn. Tracing takes one core, so several trace at once unless `alone`."""
        for candidate in candidates:
            (candidate.stop if fresh else candidate.take_warm)()
            candidate.blocks.append([])
        cold = [candidate for candidate in candidates if candidate.needs_worker]
        at_once = 1 if alone and len(cold) <= 2 else min(len(quiet.usable_cores()), MOST_AT_ONCE)
        for first in range(0, len(cold), at_once):
            together = cold[first : first + at_once]
            for candidate in together:
                candidate.launch()
            self._on_activity("starting fresh workers" if fresh else "starting")
            for candidate in together:
                candidate.await_trace()
            for candidate in together:
                candidate.start(lambda: self._on_activity("warming up"))

    def round(self, baseline: Candidate, others: Sequence[Candidate], skip_baseline: bool = False) -> None:
        """Give each candidate one turn, in random order, and pair each turn with the baseline's."""
        turns, candidates = {}, [*others] if skip_baseline else [baseline, *others]
        for candidate in self._order.sample(candidates, len(candidates)):
            with self.load.turn():
                report = candidate.take_turn()
            if report:
                self.load.discount(report.cpu_seconds)
                turns[candidate] = report.turn
        for candidate in others:
            if candidate in turns and baseline in turns:
                candidate.blocks[-1].append((turns[baseline], turns[candidate]))
        self._rounds.append(turns)

    def ratio(self, new: Candidate, old: Candidate, alpha: float = 0.05) -> statistics.Estimate | None:
        """The speed of `new` over that of `old`, from the rounds that both took part in."""
        pairs = [(turns[old], turns[new]) for turns in self._rounds if old in turns and new in turns]
        return statistics.speedup([pairs], alpha) if pairs else None

    def disturbances(self) -> list[str]:
        found, effect = [], "which can disturb the measurement."
        if quiet.others_measuring():
            found.append(f"Another kernel was measuring at the same time, {effect}")
        if (share := self.load.foreign_share()) > _BUSY_SHARE:
            found.append(BusyMachine(f"Other programs used {share:.0%} of the CPU, {effect}"))
        return found
