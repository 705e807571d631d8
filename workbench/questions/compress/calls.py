"""What the kernel and the workers of `compress` say to each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from workbench.protocol.entry_point import EntryPoint
from workbench.protocol.messages import Turn
from workbench.questions.compress.options import CompressOptions


@dataclass(frozen=True)
class VariantStarted:
    name: str | None  # None is a heartbeat during a long build


@dataclass(frozen=True)
class VariantBuilt:
    name: str
    fields: dict[str, Any]  # of a Variant
    files: dict[str, Path]  # by file ending; the first is the file that is measured


@dataclass(frozen=True)
class CallTimes:
    latencies: list[float]
    batches: Turn


class Prepared(NamedTuple):
    metric: str | None
    drop_is_relative: bool
    examples: int
    looks_untrained: bool
    warnings: list[str]


class PrepareExamples(EntryPoint[Prepared]):
    """Store the examples and the original's predictions, for the other workers."""

    folder: Path  # for the files that the workers of one `compress` share
    settings: CompressOptions


class BuildVariants(EntryPoint[VariantStarted | VariantBuilt | None]):
    """Build these variants in order, and then send None.

    Each is announced first, since the converter can abort.
    """

    folder: Path
    settings: CompressOptions
    names: list[str]


class VariantLoaded(NamedTuple):
    fields: dict[str, Any]  # of a Variant


class TimeVariant(EntryPoint[VariantLoaded | CallTimes]):
    """Load one variant, and time it for a turn at each resume."""

    folder: Path
    settings: CompressOptions
    variant: VariantBuilt
