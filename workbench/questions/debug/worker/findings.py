"""How `debug` builds a Finding, and names a place in the user's code."""

from typing import Any

from workbench.capture.origins import place, position
from workbench.results.finding import Finding, FindingKind

Where = tuple[str, int] | None  # a file and a line


def new_finding(kind: FindingKind, name: str, where: Where, message: str, **fields: Any) -> Finding:
    """Its severity is "error" unless `fields` gives another."""
    return Finding(
        kind=kind, name=name, message=message, **position(where), **{"severity": "error", **fields}
    )


def in_brackets(where: Where) -> str:
    """Such as " (train.py:19)", to follow a name in a sentence. Empty if the place is unknown."""
    return f" ({place(*where)})" if where else ""
