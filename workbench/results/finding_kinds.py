"""The kinds of finding, which the rules in `workbench/rules/` declare."""

import ast
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Severity = Literal["info", "warning", "error"]
_RULES = Path(__file__).parents[1] / "rules"


@dataclass(frozen=True)
class FindingKind:
    """Assign one at the top level of a rule's file, with literals as its arguments."""

    name: str  # `Finding.kind`, which results files hold
    title: str  # what people read in the place of the name
    severity: Severity = "error"  # unless the rule gives a finding another
    quiz_answer: str = ""  # the right choice when a replay asks where the fault or the limit is
    # If given, a finding without a `fix` takes its answer from here, by the finding's name.
    answers_without_fix: dict[str, str] | None = None


@functools.cache
def finding_kinds() -> dict[str, FindingKind]:
    """Return every kind by its name.

    The declarations are read from the rules' source. Importing a rule may import TensorFlow, which
    showing a result must not need.
    """
    kinds: dict[str, FindingKind] = {}
    for file in sorted(_RULES.glob("*/*.py")):
        for statement in ast.parse(file.read_bytes()).body:
            match statement:
                case ast.Assign(value=ast.Call(func=ast.Name("FindingKind")) as call):
                    kind = _evaluated(call)
                    assert kind.name not in kinds, f"{file} declares {kind.name} a second time"
                    kinds[kind.name] = kind
    return kinds


def _evaluated(call: ast.Call) -> FindingKind:
    keywords = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
    return FindingKind(*map(ast.literal_eval, call.args), **keywords)


class DeclaredKind:
    """Tells pydantic to refuse a file whose findings have a kind that no rule declares."""

    def __get_pydantic_core_schema__(self, _source: Any, _handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.literal_schema(list(finding_kinds()))
