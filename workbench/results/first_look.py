"""`FirstLook`: the faults that the panel found without any training."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.results.answer import Answer
from workbench.results.finding import Finding


@dataclass(frozen=True, kw_only=True)
class FirstLook(Answer):
    """Nobody asked for it, so it is kept beside a Workbench's results, and not among them."""

    kind: Literal["first_look"] = field(default="first_look", repr=False)
    findings: list[Finding] = field(default_factory=list)

    @property
    def is_clean(self) -> bool:
        return self.status == "ok" and not self.findings
