"""Pickles that share their objects, so that a variable of the loss and a callback stays one.

Each pickle ends with a list of the objects in it. A later one refers to those by their place in
that list, and so does a worker when it reports what it has changed.
"""

import pickle
import types
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import tensorflow as tf

from workbench.capture import pickling, summaries
from workbench.compat import tensorflow_private

Place = tuple[str, int]  # a part's name, and an index into its list
_WITHOUT_IDENTITY = (
    str,
    bytes,
    tuple,
    frozenset,
    types.CodeType,
    types.CellType,
    pickle.PickleBuffer,
    tf.Tensor,
)
_MODULE_NAMES = ("__package__", "__name__", "__path__", "__file__")
_modules: dict[int, types.ModuleType] = {}  # those that were restored, by the id of their namespace


@dataclass
class Known:
    """The objects of each part, as this process has them."""

    parts: dict[str, list[Any]] = field(default_factory=dict)
    # A folder of events -> the writer that is to get them.
    relayed: dict[Path, Any] = field(default_factory=dict)

    def __getitem__(self, place: Place) -> Any:
        return self.parts[place[0]][place[1]]

    def places(self) -> dict[int, Place]:
        """Return the place of each object, by its id."""
        return {
            id(each): (name, index)
            for name, part in self.parts.items()
            for index, each in enumerate(part)
        }

    def copy(self) -> "Known":
        return Known(dict(self.parts), dict(self.relayed))


@dataclass(eq=False)
class _Scope:
    """The globals of functions, or a variable of their closure.

    cloudpickle would give each function its own.
    """

    original: Any

    def __reduce__(self) -> Any:
        if not isinstance(self.original, dict):
            return _cell, ()
        names = {name: self.original[name] for name in _MODULE_NAMES if name in self.original}
        return _namespace, (names,)


def _original(value: Any) -> Any:
    return value.original if type(value) is _Scope else value


def _cell() -> types.CellType:
    return types.CellType()


def _namespace(names: dict[str, Any]) -> dict[str, Any]:
    module = types.ModuleType(names.get("__name__", ""))
    vars(module).update(names)
    _modules[id(vars(module))] = module
    return vars(module)


def _module_of(namespace: dict[str, Any]) -> types.ModuleType:
    return _modules[id(namespace)]


class LinkingPickler(pickling.Pickler):
    def __init__(
        self,
        buffer_callback: pickling.OnBuffer,
        places: dict[int, Place],
        folder: Path | None,
    ) -> None:
        """The objects in `places` are not copied.

        Events for a writer of this process will go below `folder`.
        """
        super().__init__(buffer_callback)
        self._places = places
        self._folder = folder
        self._scopes: dict[int, _Scope] = {}
        self.objects: list[Any] = []
        self.relayed: dict[Path, Any] = {}

    def _listed_objects(self) -> list[Any]:
        # The memo holds a number and the object, and no two numbers are the same.
        met = sorted(self.memo.copy().values())
        listed = [each for _, each in met if not issubclass(type(each), _WITHOUT_IDENTITY)]
        self.objects = list(map(_original, listed))
        return listed

    def persistent_id(self, value: Any) -> Place | None:
        return self._places.get(id(_original(value)))

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.ModuleType and _is_copied(value):
            self.seen.append(value)
            names = {name: each for name, each in vars(value).items() if name != "__builtins__"}
            return _module_of, (self._scope(vars(value)),), names
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return reduced
        make, arguments, *rest = reduced
        if isinstance(value, types.FunctionType):
            code, _, name, defaults, _ = arguments
            closure = tuple(map(self._scope, value.__closure__ or ())) or None
            arguments = (code, self._scope(value.__globals__), name, defaults, closure)
        elif isinstance(value, type) and rest:
            # Drop the class's tracking id, or loading it from another pickle would replace the
            # methods of this copy.
            arguments = (*arguments[:-2], None, arguments[-1])
        return make, arguments, *rest

    def _scope(self, original: Any) -> _Scope:
        return self._scopes.setdefault(id(original), _Scope(original))

    def _options_of(self, writer: Any) -> dict[str, Any] | None:
        options = super()._options_of(writer)
        if options or not (self._folder and tensorflow_private.writes_summaries(writer)):
            return options
        folder = self._folder / f"events-{uuid.uuid4().hex}"
        self.relayed[folder] = writer
        return summaries.relayed_options(folder)


def _is_copied(module: types.ModuleType) -> bool:
    return (
        id(vars(module)) in _modules
        or module.__name__ in cloudpickle.list_registry_pickle_by_value()
    )
