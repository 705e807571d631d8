"""What a result was measured on: the snapshot and the machine."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """Names the model and data as they stood when the Workbench was made."""

    id: str
    name: str
    parameters: int | None  # None for a model that was not built yet
    taken: str  # ISO 8601


@dataclass(frozen=True, kw_only=True)
class Machine:
    system: str
    processor: str
    cores: int
    memory: int
    gpus: list[str]
    versions: dict[str, str]
