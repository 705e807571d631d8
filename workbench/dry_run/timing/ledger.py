"""`Ledger`: the seconds of a timed run by place, and what is left of its budget."""

import collections
import contextlib
import copy
import threading
import time
from collections.abc import Callable, Iterator

from workbench.dry_run.timing.record import Amounts, Place, TimedRecord, TimingPlan

# A place and a field of `Amounts` -> its value.
Entries = dict[tuple[Place, str], float]
OURS = Place("python", ("", 0), "ours")  # work that the script by itself would not do


class Ledger:
    """A call of Keras is timed by the clock. The time between calls waits for the next sample."""

    def __init__(self, plan: TimingPlan, on_cut: Callable[[], None]) -> None:
        self.on_cut = on_cut
        self.lock = threading.RLock()  # the sampler has a thread of its own
        self.record = TimedRecord()
        self.call: Place | None = None  # of Keras, if one runs
        self.unbooked = 0.0  # seconds outside Keras since the last sample
        self.traces = 0  # of any `tf.function`, so far
        self._plan = plan
        self._entries: Entries = collections.defaultdict(float)
        self._budget_began = self._settled_at = time.perf_counter()

    @property
    def spent(self) -> float:
        """The seconds of the budget that are gone. All allowances go by this clock."""
        return time.perf_counter() - self._budget_began

    @property
    def is_over(self) -> bool:
        return self.spent >= self._plan.limit

    def after_share_of_aim(self, share: float) -> float:
        """Return the moment at which this share of the time that is left to aim for is gone."""
        return self.after_share(share, self._plan.aim)

    def after_share_of_limit(self, share: float) -> float:
        return self.after_share(share, self._plan.limit)

    def after_share(self, share: float, end: float) -> float:
        spent = self.spent
        return spent + share * max(0.0, end - spent)

    def add(self, place: Place, **amounts: float) -> None:
        with self.lock:
            for name, value in amounts.items():
                self._entries[place, name] += value

    def count_trace(self, _function: object) -> None:
        self.traces += 1

    def enter_call(self, place: Place | None) -> None:
        """Book the time from now on to this call of Keras, or with None to none."""
        with self.lock:
            self._settle()
            self.call = place

    def book(self, place: Place, is_preparation: bool) -> float:
        """Give the place the time outside Keras since the last sample, and return that."""
        with self.lock:
            self._settle()
            seconds = self.unbooked
            self.unbooked = 0.0
            self._entries[place, "seconds"] += seconds
            if is_preparation:
                self._budget_began += seconds
            return seconds

    @contextlib.contextmanager
    def unbilled(self) -> Iterator[None]:
        """Run work of our own."""
        with self.lock:
            self._settle()
            resume_with = self.call
            self.call = OURS
        try:
            yield
        finally:
            self.enter_call(resume_with)

    def entries(self) -> Entries:
        with self.lock:
            self._settle()
            return dict(self._entries)

    def so_far(self) -> TimedRecord:
        with self.lock:
            # The script goes on meanwhile, and only a shallow copy is made in one go.
            record = TimedRecord(**{name: copy.copy(v) for name, v in vars(self.record).items()})
            record.called = copy.deepcopy(record.called)
            for (place, name), value in self.entries().items():
                setattr(record.amounts.setdefault(place, Amounts()), name, value)
            record.amounts.pop(OURS, None)
            record.spent = self.spent
            return record

    def _settle(self) -> None:
        now = time.perf_counter()
        seconds = now - self._settled_at
        self._settled_at = now
        if self.call is None:
            self.unbooked += seconds
        else:
            self._entries[self.call, "seconds"] += seconds
