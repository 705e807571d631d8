"""What the kernel and the workers of `capacity` say to each other."""

from workbench.protocol.entry_point import EntryPoint
from workbench.questions.capacity.record import Footprint


class AddUpSizes(EntryPoint[Footprint]):
    """Add up what training holds, from sizes alone. It runs no step, so it works where training does not fit."""
