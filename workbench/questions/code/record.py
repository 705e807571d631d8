"""`Code`: the lines that `Workbench.code` gave, kept for the report."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.results.answer import Answer
from workbench.results.base import UNSAVED


@dataclass(frozen=True, kw_only=True)
class Code(Answer):
    kind: Literal["code"] = field(default="code", repr=False)
    text: str = ""
    # What the last check found, if it failed.
    refusal: str = field(default="", compare=False, metadata=UNSAVED)
