"""The base of the knobs that change the work itself, and must prove that learning stays."""

from typing import Any, Generic, TypeVar

from workbench.worker.declined import decline_if
from workbench.worker.knobs.base import KnobHandler, Phase, Values
from workbench.worker.restored import Restored
from workbench.worker.rewrites import proof

Plan = TypeVar("Plan")


class Rewrite(KnobHandler, Generic[Plan]):
    """A subclass has three methods: `prove` makes a plan, `run` applies it, and `write` pastes it.

    A plan holds source text, which `run` executes and `write` gives to the user, so that the two
    cannot drift apart. Any step before `write` may raise `Declined`.
    """

    phase = Phase.REWRITE
    plan: Plan
    is_applied = False

    def check(self, target: Restored) -> None:
        """Decline for reasons that need no proof."""
        decline_if(self.reason_against(target, target.arguments))

    def prove(self, target: Restored) -> Plan:
        """Return a plan that can be pickled, after showing on a copy that it learns the same."""
        raise NotImplementedError

    def depends_on(self, target: Restored) -> object:
        """Return what the plan depends on besides the snapshot. It is proven once for each."""
        return getattr(target.config, self.name)

    def run(self, target: Restored) -> None:
        """Apply `self.plan` to the model or the training data of this worker."""

    def change(self, value: Any, target: Restored) -> None:
        if value:
            self.rewrite(target)

    def rewrite(self, target: Restored) -> None:
        self.check(target)
        self.plan = self.proven_plan(target)
        self.run(target)
        self.is_applied = True

    def proven_plan(self, target: Restored) -> Plan:
        key = self.name, self.depends_on(target)
        return proof.once(target.workload, key, lambda: self.prove(target))

    def read_back(self, target: Restored) -> Values:
        return {self.name: getattr(target.config, self.name) if self.is_applied else False}
