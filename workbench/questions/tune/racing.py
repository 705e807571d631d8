"""Race settings against the best so far: each leaves as soon as it is clearly not the fastest."""

import functools

from workbench.config import Config
from workbench.measure.candidate import Candidate
from workbench.questions.tune.search import LEAST_TURNS, Search, is_decided

GROUP_SIZE = 4  # the settings in one race, as a rule
LEAST_GAIN = 1.03  # a setting must be this many times as fast as the best so far to replace it
_FAR_BEHIND = 0.5  # a setting at this share of the leader's speed leaves after two turns


def race(search: Search, configs: list[Config], promote: bool = True) -> list[Candidate]:
    """Return the settings that beat the best so far, fastest first.

    With `promote`, the fastest becomes the best, even if the deadline cuts the race short.
    """
    candidates = list(map(search.candidate, configs))
    try:
        search.take_turns(candidates, "searching", functools.partial(_still_racing, search))
    finally:
        speedups = {
            candidate: search.speedup(candidate, search.best)
            for candidate in candidates
            if len(candidate.turns) >= LEAST_TURNS
        }
        ranked = sorted(speedups, key=speedups.__getitem__, reverse=True)
        faster = [candidate for candidate in ranked if speedups[candidate] > LEAST_GAIN]
        if faster and promote:
            search.best = faster[0]
        search.stop_others()
    return faster


def _still_racing(search: Search, active: list[Candidate], turn: int) -> list[Candidate]:
    leader = max([search.best, *active], key=lambda each: search.speedup(each, search.best))
    if turn > 1:
        active = [each for each in active if search.speedup(each, leader) > _FAR_BEHIND]
    if turn < LEAST_TURNS:
        return active
    active = [each for each in active if each is leader or _is_close(search, each, leader)]
    if active == [leader] and is_decided(search.ratio(leader, search.best)):
        return []
    return active


def _is_close(search: Search, candidate: Candidate, leader: Candidate) -> bool:
    """Tell whether an 80% interval still allows that both are equally fast."""
    ratio = search.ratio(candidate, leader, alpha=0.2)
    if not (ratio and ratio.interval):
        return True
    low, high = ratio.interval
    return low < 1 < high
