"""What the kernel and the workers of `placement` say to each other."""

from typing import NamedTuple

from workbench.protocol.entry_point import EntryPoint
from workbench.questions.placement.record import DeviceLoad, Fallback, Transfer


class Partitions(NamedTuple):
    devices: list[DeviceLoad]
    transfers: list[Transfer]
    fallbacks: list[Fallback]
    notes: list[str]


class ReadPartitions(EntryPoint[Partitions]):
    """Run one step, and read the graphs into which TensorFlow cut it for its devices."""


class ChainLink(NamedTuple):
    name: str
    layers: list[str]  # the layer itself, and those that it is made of
    crossing: int  # the bytes that would cross a cut after it


class ListLayers(EntryPoint[list[ChainLink] | str]):
    """List the model's layers in the order in which they run, or say why that cannot be done."""
