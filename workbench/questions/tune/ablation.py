"""`Ablation`: try the best setting without each of its knobs, and keep those that gain."""

from collections.abc import Collection

from workbench.config import changed
from workbench.config.knobs import KNOBS
from workbench.measure.candidate import Candidate
from workbench.measure.statistics import Measurement
from workbench.questions.tune.search import LEAST_TURNS, Search, is_decided, is_gain


class Ablation:
    def __init__(self, search: Search) -> None:
        self.gains: dict[str, Measurement] = {}  # the job's speed with a knob over that without it
        self._needed: set[str] = set()  # without one of these knobs, the setting fails
        self._search = search

    def gain(self, name: str) -> float:
        return self.gains[name].value if name in self.gains else 1.0

    def unproven(self) -> list[str]:
        """Return the best setting's knobs whose gain is not shown yet.

        Those that change learning showed theirs when they were added, and passed their check
        together.
        """
        return [
            name
            for name, value in self._search.best_knobs.items()
            if not KNOBS[name].alters_learning(value)
            and name not in self._needed
            and not is_gain(self.gains.get(name))
        ]

    def seconds_needed(self) -> float:
        """Estimate how long `run` takes. A lone knob has raced the baseline already."""
        if len(self._search.best_knobs) < 2:
            return 0.0
        return len(self.unproven()) * self._search.seconds_per_setting

    def run(self) -> None:
        """Remove the knobs whose gain cannot be shown.

        A gain that is shown is not measured again, since it hardly changes when those go.
        """
        while self.unproven() and len(self._search.best_knobs) > 1:
            self._measure_gains()
            if useless := self.unproven():
                self._remove_useless(useless)
            self._search.stop_others()

    def drop_unproven(self, likeliest_first: list[str]) -> list[str]:
        """Drop the knobs that `run` had no time for, and return them.

        A lone knob needs no trial of its own, since the winner is measured afresh. So if no knob's
        gain is shown, the likeliest stays.
        """
        dropped = self.unproven()
        if dropped and len(dropped) == len(self._search.best_knobs):
            dropped.remove(max(sorted(dropped, key=likeliest_first.index), key=self.gain))
        self.remove(dropped)
        return dropped

    def remove(self, names: Collection[str]) -> None:
        """Take these knobs out of the best setting, if it has any of them."""
        if self._search.best_knobs.keys() & names:
            self._search.best = self._without(names)

    def _without(self, names: Collection[str]) -> Candidate:
        """Return the best setting less these knobs, as a candidate that has run if there is one."""
        wanted = changed(self._search.best.in_effect, **dict.fromkeys(names))
        for candidate in self._search.candidates.values():
            if candidate.in_effect == wanted:
                return candidate
        return self._search.candidate(wanted)

    def _measure_gains(self) -> None:
        without = {name: self._without([name]) for name in self.unproven()}
        try:
            self._measure([each for each in without.values() if not is_gain(self._lead_over(each))])
        finally:  # at the deadline, keep what was measured
            for name, candidate in without.items():
                if lead := self._lead_over(candidate):
                    self.gains[name] = lead
                elif candidate.failure:
                    self._needed.add(name)

    def _remove_useless(self, useless: list[str]) -> None:
        """Remove them all at once, or only the least if each was useless just beside another."""
        if len(useless) > 1:
            stripped = self._without(useless)
            self._measure([stripped])
            if stripped.failure or is_gain(self._lead_over(stripped)):
                useless = [min(useless, key=self.gain)]
        self._search.best = self._without(useless)

    def _measure(self, candidates: list[Candidate]) -> None:
        """Take turns until the best setting has shown a gain over each candidate, or cannot."""

        def undecided(active: list[Candidate], turn: int) -> list[Candidate]:
            if turn < LEAST_TURNS:
                return active
            return [each for each in active if not is_decided(self._lead_over(each))]

        self._search.take_turns(candidates, "trying each knob's worth", undecided)

    def _lead_over(self, candidate: Candidate) -> Measurement | None:
        return self._search.ratio(self._search.best, candidate)
