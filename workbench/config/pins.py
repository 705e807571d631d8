"""The reader for the `pins` knob: which device each layer runs on."""

import contextlib
import re
from collections.abc import Mapping

from workbench.config import values
from workbench.config.specs import Frozen


class Pins(Frozen):
    """A layer's name -> a device, or the name of a layer to stay with."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __str__(self) -> str:
        return " ".join(f"{layer}@{place}" for layer, place in self.items())


def read(value: object) -> Pins:
    expected = (
        'layers and their places, such as {"conv": "CPU:0", "head": "CPU:1"} or'
        " conv@CPU:0+head@CPU:1"
    )
    if isinstance(value, str):
        parts = re.findall(r"[^+,;\s]+", re.sub(r"\s*@\s*", "@", value))
        pairs = (part.partition("@") for part in parts)
        value = {layer: place for layer, _, place in pairs}
    if not isinstance(value, Mapping):
        raise TypeError(expected)
    pins = {str(getattr(layer, "name", layer)): _place(place) for layer, place in value.items()}
    if not pins or not all(pins) or not all(pins.values()):
        raise ValueError(expected)
    return Pins(pins)


def _place(place: object) -> str:
    name = str(getattr(place, "name", place))
    with contextlib.suppress(ValueError):
        return values.device(name)
    return name


def is_device(place: str) -> bool:
    return bool(re.fullmatch(r"[CG]PU:\d+", place))


def is_cpu(device: str | None) -> bool:
    return device is not None and device.startswith("CPU")
