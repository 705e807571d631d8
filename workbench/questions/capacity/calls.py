"""What the kernel and the workers of `capacity` say to each other."""

from typing import NamedTuple

from workbench.protocol.entry_point import EntryPoint
from workbench.questions.capacity.record import Footprint


class Sizes(NamedTuple):
    footprint: Footprint
    largest_batch: int | None  # that the data can fill, if that is known
    notes: list[str]


class AddUpSizes(EntryPoint[Sizes]):
    """Add up what training holds, from sizes alone.

    It runs no step, so it works where training does not fit.
    """
