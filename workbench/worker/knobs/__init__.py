"""One module for each knob, with a `KnobHandler`.

Every module in this folder is imported automatically.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from workbench.capture.capabilities import KERAS_3, Capabilities
from workbench.capture.describe import capabilities_of
from workbench.capture.workload import KnobFacts
from workbench.compat.interfaces import ModelLike
from workbench.config import Config
from workbench.config.knobs import KNOBS
from workbench.worker.knobs.base import DataKnob, KnobHandler

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def new_handlers(capabilities: Capabilities = KERAS_3) -> list[KnobHandler]:
    """A new handler for every knob that this code can have, in the order in which they apply."""
    classes = [
        cls
        for cls in (*KnobHandler.__subclasses__(), *DataKnob.__subclasses__())
        if cls is not DataKnob
    ]
    classes = [
        cls
        for cls in classes
        if cls.with_fit in {None, capabilities.has_fit} and {*cls.names} - capabilities.lacks.keys()
    ]
    return [
        cls()
        for cls in sorted(classes, key=lambda cls: (cls.phase, list(KNOBS).index(cls.names[0])))
    ]


def model_values(model: ModelLike) -> dict[str, Any]:
    """The values of the knobs that do not act on the data, as the model has them."""
    handlers = [
        handler
        for handler in new_handlers(capabilities_of(model))
        if not isinstance(handler, DataKnob)
    ]
    return {name: value for handler in handlers for name, value in handler.read(model, {}).items()}


def read_knobs(model: ModelLike, arguments: Mapping[str, Any]) -> KnobFacts:
    capabilities = capabilities_of(model)
    handlers = new_handlers(capabilities)
    written = {
        name: value
        for handler in handlers
        for name, value in handler.read(model, arguments).items()
    }
    obstacles = {
        name: why
        for handler in handlers
        for name, why in handler.obstacles(model, arguments).items()
    }
    obstacles |= capabilities.lacks
    return KnobFacts(
        Config(**written), {name: reason for name in KNOBS if (reason := obstacles.get(name))}
    )
