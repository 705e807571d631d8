"""`Repetition`: steps, epochs or a loop's rounds. The first ones run, and the rest are computed."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.dry_run.timing.ledger import Entries, Ledger

_LEAST_SECONDS = 0.4  # of rounds after the first, to scale up from


class Mark(NamedTuple):
    done: int
    at: float  # as `Ledger.spent`
    entries: Entries


@dataclass(eq=False)
class Repetition:
    ledger: Ledger
    length: int | None  # in rounds, if it is known
    due_at: float  # it is cut from then on
    finish_by: float  # unless it will end by then; with an unknown length, it is given until then
    least: int = 1  # rounds after the first
    period: int = 1  # rounds are alike only in groups of so many
    # So many rounds that trace a new shape are not scaled up from. In further ones it is usual.
    warm_ups: int = 3
    done: int = 0
    is_cut: bool = False
    _marks: list[Mark] = field(default_factory=list)
    _price_at_cut: Entries | None = None

    def __post_init__(self) -> None:
        self._traces = self.ledger.traces
        self.began = time.perf_counter()
        self._start = Mark(self.done, self.ledger.spent, self.ledger.entries())

    @property
    def rounds_left(self) -> int | None:
        return None if self.length is None else max(1, self.length - self.done)

    def is_due(self, done: int) -> bool:
        """Note that so many rounds have ended, and tell whether to cut here."""
        self.done = done
        if done % self.period:
            return False
        now = self.ledger.spent
        marks = self._marks
        if marks and self.warm_ups and self._traces != self.ledger.traces:
            self.warm_ups -= 1
            marks.clear()
        self._traces = self.ledger.traces
        if not marks or done - marks[0].done > 2 * (marks[-1].done - marks[0].done):
            marks.append(Mark(done, now, self.ledger.entries()))
        first = marks[0]
        if now < self.due_at or done - first.done < self.least or now - first.at < _LEAST_SECONDS:
            return False
        if self.length is None:
            return now >= self.finish_by
        base = self._base(done)
        needed = (self.length - done) * (now - base.at) / (done - base.done)
        return done < self.length and now + needed > self.finish_by

    def _base(self, done: int) -> Mark:
        """Return the mark from which the rounds stand for the rest: the last in the first half.

        Early rounds trace, and empty the buffers that filled meanwhile.
        """
        middle = (self._marks[0].done + done) / 2
        return [mark for mark in self._marks if mark.done <= middle][-1]

    def rate(self) -> float | None:
        """Return the rounds per second of a whole run, if two have ended."""
        if not self._marks or self.done <= self._marks[0].done:
            return None
        each_round = self._each_round(self._base(self.done), self.done)
        seconds = sum(value for (_, name), value in each_round.items() if name == "seconds")
        return 1 / seconds if seconds > 0 else None

    def price(self, done: int) -> Entries:
        """Return what one more round would add, after so many."""
        if self._price_at_cut is not None:
            return self._price_at_cut
        if self._marks and done > self._marks[0].done:
            return self._each_round(self._base(done), done)
        return _without_tracing(self._each_round(self._start, done))

    def cut(self, done: int, may_end_sooner: bool = False) -> None:
        """Book the rounds after the first `done`."""
        with self.ledger.lock:
            if self.is_cut:
                return
            self.is_cut = True
            self.ledger.on_cut()
            left = max(0, (self.length or 0) - done)
            self._price_at_cut = self.price(done)
            for (place, name), value in self._price_at_cut.items():
                amount = left * value
                if name == "seconds":
                    self.ledger.add(place, seconds=amount, scaled=amount)
                    self.ledger.add(place, less=amount if may_end_sooner else 0.0)
                elif name != "scaled" and not (name == "less" and may_end_sooner):
                    self.ledger.add(place, **{name: amount})

    def _each_round(self, base: Mark, done: int) -> Entries:
        rounds = max(1, done - base.done)
        entries = self.ledger.entries()
        return {key: (value - base.entries.get(key, 0)) / rounds for key, value in entries.items()}


def _without_tracing(entries: Entries) -> Entries:
    """Return a first round's entries less what only a first round has."""
    kept = {}
    for (place, name), value in entries.items():
        if name == "seconds":
            kept[place, name] = max(0.0, value - entries.get((place, "tracing"), 0))
        elif name not in {"traces", "tracing", "models"}:
            kept[place, name] = value
    return kept
