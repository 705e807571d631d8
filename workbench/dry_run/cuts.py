"""Where a dry run cuts its epochs and loops short: by the clock, or just where an earlier run did."""

import math
import time
from collections.abc import Mapping

from workbench.dry_run.record import CutKey

_PATIENCE = 30.0  # seconds after which a run no longer waits for an earlier run's cut


class Cuts:
    def __init__(self, earlier: Mapping[CutKey, int] | None = None) -> None:
        self.earlier = earlier
        self.made: dict[CutKey, int] = {}


class Stretch:
    """Something that repeats and may be cut, such as the steps of one epoch."""

    def __init__(self, cuts: Cuts, key: CutKey, seconds: float, most: float = math.inf) -> None:
        self.is_cut = False
        self._cuts, self._key, self._seconds, self._most = cuts, key, seconds, most
        self._began: float | None = None

    def is_due(self, done: int, is_good_place: bool = True) -> bool:
        """Tell whether to cut after `done`.

        The clock starts at the first call, since that round has traced.
        """
        if self._began is None:
            self._began = time.monotonic()
            is_good_place = False
        seconds = time.monotonic() - self._began
        if self._cuts.earlier is not None:
            return (
                done >= self._cuts.earlier.get(self._key, math.inf)
                or seconds > _PATIENCE + 10 * self._seconds
            )
        return is_good_place and (seconds >= self._seconds or done >= self._most)

    def cut(self, done: int) -> None:
        self.is_cut = True
        self._cuts.made[self._key] = done


def ends_a_call(steps: int, steps_per_call: int) -> bool:
    """Tell whether a run with fused steps can stop here too.

    Powers of two also suit other batch sizes.
    """
    calls, rest = divmod(steps, steps_per_call)
    return not rest and calls.bit_count() == 1
