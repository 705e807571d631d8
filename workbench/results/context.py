"""What a result was measured on: the snapshot and the machine."""

from dataclasses import dataclass
from typing import Any

from workbench.errors import place_text


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """Names the model and data as they stood when the Workbench was made."""

    id: str
    name: str
    parameters: int | None  # None for a model that was not built yet
    taken: str  # ISO 8601
    # Digests that are equal for snapshots that hold the same, also after a restart. Empty in files
    # of version 1.
    fingerprint: str = ""  # of the layers, the data, the user's code and the settings
    weights: str = ""


@dataclass(frozen=True, kw_only=True)
class Machine:
    system: str
    processor: str
    cores: int
    memory: int
    gpus: list[str]
    versions: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Located:
    """Something with a place in the user's source code."""

    file: str | None = None  # a path, or "cell 4"
    line: int | None = None
    quote: str = ""  # the line's text, in a cell: its number alone does not find it

    @property
    def place(self) -> str:
        """`train.py:19`, or `cell 4, line 2` with its text. Empty if it is not known."""
        return "" if self.file is None else place_text(self.file, self.line, self.quote)


def location_of(located: Located) -> dict[str, Any]:
    """Return the fields that give another record the same place."""
    return {"file": located.file, "line": located.line, "quote": located.quote}
