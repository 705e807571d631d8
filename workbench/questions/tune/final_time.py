"""Estimate the time that a winner needs after the search: for its last check, and fresh turns."""

import math
from statistics import fmean

from workbench.measure.candidate import Candidate
from workbench.questions.tune.search import Search

_WRITING_SECONDS = 1.5  # to write the patch
_DRY_RUN_SECONDS = 3.0  # for which a dry run trains
# The most that the search leaves for the last check: in seconds, and as a share of the budget.
_LONGEST_CHECK = 25.0
_CHECK_SHARE = 0.4
_FRESH_TURNS = 10
_TURN_OVERHEAD = 1.3  # a turn's whole time over the part of it that is timed
_START_MARGIN = 1.2
_CACHE_PLANNING_SECONDS = 2.5
_VALIDATING_SECONDS = 1.0


def final_seconds(search: Search) -> float:
    """Return the time that the last check and the fresh turns would take for the best setting."""
    both = (search.baseline, search.best)
    checking = _WRITING_SECONDS + sum(_dry_run_seconds(search, each) for each in both)
    checking = min(checking, _LONGEST_CHECK, _CHECK_SHARE * search.deadline.budget)
    return checking + sum(_confirming_seconds(search, each) for each in both)


def _dry_run_seconds(search: Search, candidate: Candidate) -> float:
    job = candidate.timed_job()
    whole_training = job.seconds(search.epochs) if job else math.inf
    short_training = 2 * (candidate.readback.startup or 0) + _DRY_RUN_SECONDS
    return 1 + search.context.workload.seconds_to_training + min(whole_training, short_training)


def _confirming_seconds(search: Search, candidate: Candidate) -> float:
    seconds = search.context.starting_seconds([candidate], _START_MARGIN)
    if candidate.readback.effective.cache:
        seconds += _CACHE_PLANNING_SECONDS
    costs = candidate.costs
    if costs and costs.validation:
        seconds += costs.first_validation - costs.validation + _VALIDATING_SECONDS
    if candidate.turns:
        seconds += _FRESH_TURNS * _TURN_OVERHEAD * fmean(turn.seconds for turn in candidate.turns)
    return seconds
