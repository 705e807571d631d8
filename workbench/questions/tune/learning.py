"""Knobs that change what is learnt: a faster setting wins only if it also passes `check`."""

from dataclasses import dataclass, field

from workbench.config import Config
from workbench.measure.internal_errors import raise_if_internal
from workbench.questions.check.record import SQUARE_ROOT, Check
from workbench.questions.check.run import SEEDS, check
from workbench.questions.tune.proposals import Proposals
from workbench.questions.tune.racing import GROUP_SIZE, race
from workbench.questions.tune.search import Search, is_gain


@dataclass
class LearningSearch:
    search: Search
    may_scale_learning_rate: bool
    checks: list[Check] = field(default_factory=list)

    def improve(self, proposals: Proposals) -> bool:
        """Add the fastest such knob that still learns to the best setting. Tell if one did."""
        search = self.search
        best = search.best
        # A knob that has passed its check keeps its value.
        taken = best.config.to_dict().items()
        neighbours = proposals.neighbours(best.config, learning=True)
        additions = [config for config in neighbours if taken <= config.to_dict().items()]
        for faster in race(search, search.untried(additions)[: 2 * GROUP_SIZE], promote=False):
            if is_gain(search.ratio(faster, best)) and self._take_if_it_learns(faster.config):
                return True
        return False

    def _take_if_it_learns(self, config: Config) -> bool:
        search = self.search
        context = search.context
        least_seconds = 2 * SEEDS * search.seconds_per_setting  # each seed starts two workers
        if search.deadline.left < least_seconds:
            context.notes.append(
                "A faster setting that changes learning is left out: no time to check it."
            )
            return False
        result = check(
            context.changed(config=config),
            context.within("checking", 1),
            SEEDS,
            budget=max(search.deadline.left / 4, least_seconds),
            epochs=None,
        )
        context.stop_if_cancelled()
        raise_if_internal(result)
        self.checks.append(result)
        if result.verdict == "learns":
            search.best = search.candidate(config)
            return True
        # Another batch size may learn as well once the learning rate is scaled with it.
        if self.may_scale_learning_rate and SQUARE_ROOT in result.scalings:
            return self._take_if_it_learns(result.scalings[SQUARE_ROOT])
        return False
