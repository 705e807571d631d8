"""One module for each knob, with a `KnobHandler`.

Every module in this folder is imported automatically.
"""

import importlib
import pkgutil
from collections.abc import Iterator

from workbench.capture.capabilities import KERAS_3, Capabilities
from workbench.capture.describe import capabilities_of
from workbench.capture.workload import KnobFacts
from workbench.compat.interfaces import ModelLike
from workbench.config import Config
from workbench.config.knobs import KNOBS
from workbench.worker.knobs.base import Arguments, KnobHandler, Values

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def _descendants(base: type[KnobHandler]) -> Iterator[type[KnobHandler]]:
    for cls in base.__subclasses__():
        yield cls
        yield from _descendants(cls)


def new_handlers(capabilities: Capabilities = KERAS_3) -> list[KnobHandler]:
    """Return a new handler for each knob that this code can have, in the order of application."""
    handlers = [
        cls()
        for cls in _descendants(KnobHandler)
        if cls.with_fit in {None, capabilities.has_fit} and any(map(capabilities.offers, cls.names))
    ]
    return sorted(handlers, key=lambda handler: (handler.phase, list(KNOBS).index(handler.name)))


def model_values(model: ModelLike) -> Values:
    """Return the values of the knobs that say neither what the data is nor where it trains."""
    values: Values = {}
    for handler in new_handlers(capabilities_of(model)):
        if handler.describes_model:
            values |= handler.read(model, {})
    return values


def read_knobs(model: ModelLike, arguments: Arguments) -> KnobFacts:
    """Return each knob's value as the user wrote it, and why some knobs cannot apply."""
    capabilities = capabilities_of(model)
    written: Values = {}
    obstacles: Values = {}
    for handler in new_handlers(capabilities):
        written |= handler.read(model, arguments)
        obstacles |= handler.obstacles(model, arguments)
    obstacles |= capabilities.lacks
    unavailable = {name: reason for name in KNOBS if (reason := obstacles.get(name))}
    return KnobFacts(Config(**written), unavailable)
