"""`Tuner`: the steps of the search, from the code as written to a winner whose patch has run."""

import math
import time

from workbench.config import Config
from workbench.config.knobs import KNOBS
from workbench.measure.candidate import Candidate
from workbench.measure.client import RunFailed
from workbench.measure.context import require
from workbench.measure.split import measure_split
from workbench.protocol.messages import Failure
from workbench.questions.tune.ablation import Ablation
from workbench.questions.tune.final_time import final_seconds
from workbench.questions.tune.learning import LearningSearch
from workbench.questions.tune.patches import Patches
from workbench.questions.tune.proposals import Proposals
from workbench.questions.tune.racing import GROUP_SIZE, LEAST_GAIN, race
from workbench.questions.tune.search import Search
from workbench.questions.tune.space import Knobs, Known, Space, guessed_split, read_knobs
from workbench.results.step_times import Split

_ROOM_TO_SPLIT = 8  # with time for fewer settings than this, a step's split is only guessed
_QUICK_STEP = 0.003  # seconds
_SHARE_FOR_CHECKS = 0.6  # of the search's time, if some knobs change learning
_ABLATION_MARGIN = 1.5
LATE = 2.0  # seconds beyond the budget that need no note


class Tuner:
    def __init__(self, search: Search, knobs: Knobs, known: Known, patches: Patches) -> None:
        self.search = search
        self.context = search.context
        self.knobs = knobs
        self.split = known.split
        self.ablation = Ablation(search)
        self.learning = LearningSearch(search, "learning_rate" in knobs)
        self.patches = patches
        self.untried: list[Config] = []  # the settings that the budget left no time for
        self.nothing_to_try = False
        self.fresh: list[Candidate] = []  # the baseline and the winner, once in fresh workers
        self._known = known
        self._proposals = self._new_proposals(None)
        # The knobs that are allowed as a part of the usual set, and not singled out by the user.
        usual = read_knobs(None).keys()
        self._by_default = set(usual) if usual <= knobs.keys() else set()

    def find_winner(self) -> None:
        with self.search.reserving(0):  # a winner gets its last check even if the budget has ended
            self._remove_waste()
            self._explore()
        self._keep_what_gains()
        while not self._passes_last_check():
            self._race_without_refused()
            self._keep_what_gains()

    def _remove_waste(self) -> None:
        """Try what removes work. It comes first since it changes what every other knob is worth."""
        for (name, value), reason in self._proposals.space.skipped.items():
            self.context.notes.append(f"{name}={value!r} was not tried again: {reason}.")
        configs = self._proposals.against_waste(self._known.fixes)
        self._race(configs[:1])
        if not self.search.has_winner:
            self._race(self.search.untried(configs[1:])[:GROUP_SIZE])
        self.untried = self._neighbours()

    def _explore(self) -> None:
        """Try the other knobs: several at once, then singly, then those that change learning."""
        search = self.search
        if search.has_winner and self._room() < 3:
            return
        with search.reserving(final_seconds(search) if search.has_winner else 0):
            self._survey()
        may_change_learning = any(
            KNOBS[name].alters_learning(value)
            for name, values in self._proposals.space.values.items()
            for value in values
        )
        if may_change_learning or self.nothing_to_try:
            self._note_unavailable()
        for_checks = 0.0
        if may_change_learning:
            for_checks = _SHARE_FOR_CHECKS * (search.deadline.left - final_seconds(search))

        self._race_first_settings()
        self._race_neighbours(for_checks)
        self.untried = self._neighbours()
        if may_change_learning:
            with search.reserving(final_seconds(search)):
                while self.learning.improve(self._proposals):
                    pass
        # Without a winner, the time that one would have needed goes to further settings.
        while not search.has_winner and search.room() and self._neighbours():
            self._race(self._neighbours()[:1])
        self.untried = self._neighbours()

    def _survey(self) -> None:
        """Measure the best setting so far, and find the part of its step that takes the time."""
        search = self.search
        if not search.has_winner:
            self._measure_baseline()
        self._require_memory_limit()
        # An earlier diagnosis has split the step of the code as written, but not a winner's.
        if search.has_winner or not self.split:
            self.split = None
            if search.room() >= _ROOM_TO_SPLIT:
                self.split = measure_split(self.context, search.best, rounds=2, fusing=False)
        search.time_jobs()
        self._leave_out_threads_if_busy()
        # As a guess, a quick step is mostly its launch, and a slow one may wait for its input.
        step = search.best.rough_step_seconds
        guess = guessed_split(step, input_share=0.1 if step < _QUICK_STEP else 0.5)
        self._proposals = self._new_proposals(self.split or guess)
        self.nothing_to_try = not any(
            self._proposals.neighbours(Config(), learning) for learning in (False, True)
        )

    def _measure_baseline(self) -> None:
        search = self.search
        began = time.monotonic()
        self.context.scheduler.start([search.baseline])
        for _ in range(2):
            self.context.scheduler.round(search.baseline, [])
        require(search.baseline)
        search.seconds_per_setting = max(search.seconds_per_setting, time.monotonic() - began)

    def _require_memory_limit(self) -> None:
        limit = self.context.options.limits.max_memory
        peak = self.context.trial(self.search.baseline).peak or 0
        if limit and peak > limit:
            message = (
                f"The code as written peaks at {peak / 1e6:,.0f} MB, above max_memory"
                f" ({limit / 1e6:,.0f} MB). Raise the limit, or run capacity to find a setting that"
                " fits."
            )
            raise RunFailed(Failure("out_of_memory", message))

    def _leave_out_threads_if_busy(self) -> None:
        """Refuse `threads` on a busy machine, where fewer win now and would lose afterwards."""
        is_our_choice = "threads" in self._by_default and not self.knobs["threads"]
        refused = self.search.refused
        if is_our_choice and self.context.scheduler.is_machine_busy and "threads" not in refused:
            refused.add("threads")
            self.context.notes.append(
                "threads is left out: while other programs run, fewer threads only seem faster."
            )

    def _note_unavailable(self) -> None:
        for name, reason in self.context.workload.unavailable.items():
            if name in self.knobs and name not in self._by_default:
                self.context.notes.append(f"{name} cannot apply: {reason}.")

    def _race_first_settings(self) -> None:
        room = self._room()
        # Half of the room is for trying the winner without each of its knobs.
        configs = self._proposals.first_settings(self.search.best.config, max(1, room // 2))
        count = max(2, room // 3) if room > 1 else 1
        self._race(self.search.untried(configs)[:count])

    def _race_neighbours(self, seconds_for_checks: float) -> None:
        """Change one knob at a time, while that leaves time for the ablation and the checks."""
        search = self.search
        while True:
            for_ablation = len(search.best.config.to_dict()) + 1
            for_checks = math.ceil(seconds_for_checks / search.seconds_per_setting)
            count = min(GROUP_SIZE, self._room() - for_ablation - for_checks)
            configs = self._neighbours()
            if count <= 0 or not configs:
                return
            self._race(configs[:count])

    def _keep_what_gains(self) -> None:
        """Run the ablation, if need be in the last check's time. Then drop what is not shown."""
        search = self.search
        self._leave_out_threads_if_busy()
        self.ablation.remove(search.refused)
        spare = search.deadline.left - _ABLATION_MARGIN * self.ablation.seconds_needed()
        with search.reserving(max(0, min(spare, final_seconds(search)))):
            self.ablation.run()
        if dropped := self.ablation.drop_unproven(self._proposals.likeliest_first()):
            self.context.notes.append(
                f"There was no time to show a gain of {', '.join(dropped)}, so that is left out."
            )

    def _passes_last_check(self) -> bool:
        """Run the winner's patch. If it fails, keep the knobs that pass, and refuse the others."""
        search = self.search
        if not search.best_knobs:
            return True
        began = time.monotonic()
        self.context.end_workers()
        by_gain = sorted(search.best_knobs, key=self.ablation.gain, reverse=True)
        trial = self.context.trial(search.best) if search.best.turns else None
        passing, problems = self.patches.best_part(search.best.in_effect, by_gain, trial)
        late = max(0, -search.deadline.left)
        search.deadline.end += late
        if late > LATE:
            self.context.notes.append(
                f"Running the patch took {time.monotonic() - began:.0f} s, more than the budget had"
                " left for it."
            )
        if not problems:
            return True
        for name, problem in problems.items():
            self.context.notes.append(f"The last check dropped {name}: with it, {problem}.")
            search.refuse(name, problem)
        search.best = search.candidate(passing)
        self.ablation.gains.clear()
        return False

    def _race_without_refused(self) -> None:
        """Race the settings again: a knob that gained nothing beside a refused one may now win."""
        search = self.search
        passing = search.best
        fastest = max(
            search.candidates.values(), key=lambda each: search.speedup(each, search.baseline)
        )
        if search.speedup(fastest, search.baseline) > LEAST_GAIN:
            search.best = fastest
        configs = search.untried(list(search.candidates))[:GROUP_SIZE]
        if passing is not search.best:
            configs.insert(0, passing.config)
        self._race(configs)

    def _race(self, configs: list[Config]) -> None:
        """Race these settings. Time is reserved for the later steps only if there is a winner."""
        for_winner = self.ablation.seconds_needed() + final_seconds(self.search)
        with self.search.reserving(for_winner if self.search.has_winner else 0):
            race(self.search, configs)

    def _room(self) -> int:
        """Return how many more settings there is time for, before the last check."""
        return self.search.room(final_seconds(self.search))

    def _neighbours(self) -> list[Config]:
        return self.search.untried(self._proposals.neighbours(self.search.best.config))

    def _new_proposals(self, split: Split | None) -> Proposals:
        best = self.search.best
        workload = self.context.workload
        present = best.readback.effective if best.turns else workload.written
        return Proposals(Space(workload, self.knobs, present, split, self._known), best.timed_job())
