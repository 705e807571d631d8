"""One module for each knob, with a `KnobHandler`. Every module in this folder is imported automatically."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from workbench.capture.describe import kind_of
from workbench.capture.kinds import KERAS_3, Kind
from workbench.capture.workload import KnobFacts
from workbench.config import Config
from workbench.config.knobs import KNOBS
from workbench.worker.knobs.base import DataKnob, KnobHandler

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def new_handlers(kind: Kind = KERAS_3) -> list[KnobHandler]:
    """A new handler for every knob that this kind of code has, in the order in which they apply."""
    classes = [cls for cls in (*KnobHandler.__subclasses__(), *DataKnob.__subclasses__()) if cls is not DataKnob]
    classes = [cls for cls in classes if cls.with_fit in {None, kind.has_fit} and {*cls.names} - kind.lacks.keys()]
    return [cls() for cls in sorted(classes, key=lambda cls: (cls.phase, list(KNOBS).index(cls.names[0])))]


def model_values(model: Any) -> dict[str, Any]:
    """The values of the knobs that do not act on the data, as the model has them."""
    handlers = [handler for handler in new_handlers(kind_of(model)) if not isinstance(handler, DataKnob)]
    return {name: value for handler in handlers for name, value in handler.read(model, {}).items()}


def read_knobs(model: Any, arguments: Mapping[str, Any]) -> KnobFacts:
    handlers = new_handlers(kind := kind_of(model))
    written = {name: value for handler in handlers for name, value in handler.read(model, arguments).items()}
    obstacles = {name: why for handler in handlers for name, why in handler.obstacles(model, arguments).items()}
    obstacles |= kind.lacks
    return KnobFacts(Config(**written), {name: reason for name in KNOBS if (reason := obstacles.get(name))})
