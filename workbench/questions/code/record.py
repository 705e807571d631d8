"""`Code`: the lines that `Workbench.code` gave, kept for the report."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.results.answer import Answer


@dataclass(frozen=True, kw_only=True)
class Code(Answer):
    kind: Literal["code"] = field(default="code", repr=False)
    text: str = ""
