"""What a rule is: a function that looks at `Evidence`, and yields a `Hypothesis` for each fault.

The rules themselves are in `workbench/rules/`. docs/contributing.md adds one.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

from workbench.capture.origins import place, position
from workbench.protocol.remedies import Remedy
from workbench.results.context import Located, location_of
from workbench.results.finding import Finding
from workbench.results.finding_kinds import FindingKind

Where = tuple[str, int] | None  # a file and a line


@dataclass(frozen=True)
class Hypothesis:
    """A finding whose remedy has yet to be tried."""

    finding: Finding
    remedy: Remedy | None = None
    # For `debug`: the fault may follow from another, so the search for causes goes on.
    may_be_symptom: bool = False
    # For `diagnose`: as a warning, it must be fixed before fixes of the step itself say much.
    outweighs_step: bool = False


def hypothesis(
    kind: FindingKind,
    name: str,
    where: Where | Located,
    message: str,
    remedy: Remedy | None = None,
    *,
    may_be_symptom: bool = False,
    outweighs_step: bool = False,
    **fields: Any,
) -> Hypothesis:
    """Return what a rule yields. `fields` are further attributes of the `Finding`."""
    fields |= location_of(where) if isinstance(where, Located) else position(where)
    fields.setdefault("severity", kind.severity)
    finding = Finding(kind=kind.name, name=name, message=message, **fields)
    return Hypothesis(finding, remedy, may_be_symptom, outweighs_step)


def errors_in(hypotheses: Iterable[Hypothesis]) -> list[Hypothesis]:
    return [each for each in hypotheses if each.finding.severity == "error"]


def in_brackets(where: Where) -> str:
    """Return " (train.py:19)", to follow a name in a sentence, or nothing for an unknown place."""
    return f" ({place(*where)})" if where else ""


E = TypeVar("E")
Test = Callable[[E], Iterator[Hypothesis]]


@dataclass(frozen=True)
class Rule:
    evidence: type
    test: Test[Any]
    order: int
    topic: str


_rules: list[Rule] = []


class Evidence:
    """What a question has measured or restored, for rules to look at."""

    folder: ClassVar[str]  # in `workbench/rules/`; it holds the rules for this class

    @classmethod
    def rule(cls, order: int = 50, topic: str = "") -> Callable[[Test[Self]], Test[Any]]:
        """Return a decorator that makes a function a rule for this evidence.

        Rules with a lower `order` run first. `debug` lists the `topic` of a rule about learning
        as examined or as not examined.
        """

        def register(test: Test[Self]) -> Test[Any]:
            _rules.append(Rule(cls, test, order, topic))
            return test

        return register

    @classmethod
    def rules(cls) -> list[Rule]:
        """Return the rules for this evidence, in the order in which they run."""
        _import_rules(cls.folder)
        own = [rule for rule in _rules if rule.evidence is cls]
        return sorted(own, key=lambda rule: (rule.order, rule.test.__module__))

    def hypotheses(self) -> Iterator[Hypothesis]:
        """Run the rules, each only once those before it are exhausted."""
        for rule in self.rules():
            yield from rule.test(self)


@functools.cache
def _import_rules(folder: str) -> None:
    package = importlib.import_module(f"workbench.rules.{folder}")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
