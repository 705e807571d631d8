"""Where a dry run cuts its epochs and loops short: by the clock, or where an earlier run did."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from workbench.dry_run.record import CutKey

_PATIENCE = 30.0  # seconds after which a run no longer waits for an earlier run's cut


@dataclass
class Cuts:
    """After how many rounds each stretch is cut."""

    earlier: Mapping[CutKey, int] | None = None  # None cuts by the clock
    made: dict[CutKey, int] = field(default_factory=dict)


@dataclass
class Stretch:
    """Something that repeats and may be cut, such as the steps of one epoch."""

    cuts: Cuts
    key: CutKey
    seconds: float
    most: float = math.inf  # rounds
    is_cut: bool = False
    _began: float | None = None

    def is_due(self, done: int, is_good_place: bool = True) -> bool:
        """Tell whether to cut after `done` rounds.

        The clock starts at the first call, since that round has traced.
        """
        if self._began is None:
            self._began = time.monotonic()
            is_good_place = False
        seconds = time.monotonic() - self._began
        if self.cuts.earlier is None:
            return is_good_place and (seconds >= self.seconds or done >= self.most)
        is_overdue = seconds > _PATIENCE + 10 * self.seconds
        return is_overdue or done >= self.cuts.earlier.get(self.key, math.inf)

    def cut(self, done: int) -> None:
        self.is_cut = True
        self.cuts.made[self.key] = done


def ends_a_call(steps: int, steps_per_call: int) -> bool:
    """Tell whether a run with fused steps can stop here too.

    Powers of two also suit other batch sizes.
    """
    calls, rest = divmod(steps, steps_per_call)
    return not rest and calls.bit_count() == 1
