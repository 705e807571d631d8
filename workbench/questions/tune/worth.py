"""`Worth`: try the best setting without each of its knobs, and keep only those whose own gain is shown."""

from collections.abc import Collection

from workbench.config import changed
from workbench.config.knobs import KNOBS
from workbench.measure.candidate import Candidate
from workbench.measure.statistics import Measurement
from workbench.questions.tune.search import Search, in_effect, is_gain


class Worth:
    def __init__(self, search: Search) -> None:
        self.of_knob: dict[str, Measurement] = {}  # the job's speed with it over that without
        self._needed: set[str] = set()  # without one of these, the rest fails
        self._search = search

    def unproven(self) -> list[str]:
        """Return the best setting's knobs whose gain is not shown yet.

        Those that change learning showed theirs when they were added, and passed their check
        together.
        """
        knobs = in_effect(self._search.best).to_dict()
        names = [name for name, value in knobs.items() if not KNOBS[name].alters_learning(value)]
        return [
            name
            for name in names
            if name not in self._needed and not is_gain(self.of_knob.get(name))
        ]

    def seconds_needed(self) -> float:
        """Return about how long `strip` takes. A lone knob has raced the baseline already."""
        if len(in_effect(self._search.best).to_dict()) < 2:
            return 0.0
        return len(self.unproven()) * self._search.candidate_seconds

    def strip(self) -> None:
        """Remove the knobs whose gain cannot be shown.

        What a knob is worth hardly changes when those go.
        """
        search = self._search
        while self.unproven() and len(in_effect(search.best).to_dict()) > 1:
            self._measure(self.unproven())
            if useless := self.unproven():
                self._remove_useless(useless)
            search.stop_others()

    def settle(self, by_promise: list[str]) -> list[str]:
        """Drop the knobs that `strip` had no time for, and return them.

        A lone knob needs no trial of its own, since the winner is measured afresh. So the likeliest
        stays if none is shown.
        """
        search, dropped = self._search, self.unproven()
        if len(dropped) == len(in_effect(search.best).to_dict()) > 0:
            dropped.remove(
                max(dropped, key=lambda name: (self.value(name), -by_promise.index(name)))
            )
        if dropped:
            search.best = self._without(dropped)
        return dropped

    def remove(self, names: Collection[str]) -> None:
        if in_effect(self._search.best).to_dict().keys() & set(names):
            self._search.best = self._without(names)

    def value(self, name: str) -> float:
        return self.of_knob[name].value if name in self.of_knob else 1.0

    def _without(self, names: Collection[str]) -> Candidate:
        """Return a candidate for the best setting less these knobs: one that has run already, if there is one."""
        search = self._search
        wanted = changed(in_effect(search.best), **dict.fromkeys(names))
        alike = (
            candidate for candidate in search.candidates.values() if in_effect(candidate) == wanted
        )
        return next(alike, None) or search.candidate(wanted)

    def _measure(self, names: list[str]) -> None:
        search = self._search
        without = {name: self._without([name]) for name in names}
        undecided = [
            other for other in without.values() if not is_gain(search.ratio(search.best, other))
        ]
        try:
            search.weigh(undecided)
        finally:  # also at the deadline
            for name, other in without.items():
                if ratio := search.ratio(search.best, other):
                    self.of_knob[name] = ratio
                elif other.failure:
                    self._needed.add(name)

    def _remove_useless(self, useless: list[str]) -> None:
        """Remove them all at once, unless each was useless only beside another.

        Then only the least goes.
        """
        search = self._search
        if len(useless) > 1:
            stripped = self._without(useless)
            search.weigh([stripped])
            if stripped.failure or is_gain(search.ratio(search.best, stripped)):
                useless = [min(useless, key=self.value)]
        search.best = self._without(useless)
