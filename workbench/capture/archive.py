"""A snapshot on disk: a file for each part, with its pickle and the arrays that every worker maps without copying."""

import contextlib
import functools
import mmap
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import cloudpickle
import numpy as np

from workbench.capture import blame, fingerprint, pickling
from workbench.capture.linking import Known, LinkingPickler
from workbench.capture.workload import PartFacts, replacing
from workbench.compat import versions
from workbench.errors import WorkloadError

_INDEX_BYTES = 8  # at a file's end; they say where its pickle starts
_ALIGNMENT = 64  # bytes; TensorFlow copies an array that is not aligned to this
_INLINE_BELOW = 4096
_MADV_POPULATE_READ = 22
# Linked parts use their arrays, and so are written anew whenever these are.
_DATA_PARTS = ("data", "validation")
_REUSED_FROM, _CHUNK = 1_000_000, 16_000_000  # bytes

Span = tuple[str, int, int]  # the part whose file holds an array, and where in it
_OnBuffer = Callable[[pickle.PickleBuffer], bool]
T = TypeVar("T")


class _Pickled(NamedTuple):
    data: bytes
    buffers: list[pickle.PickleBuffer]  # its large arrays
    seen: list[Any]  # the objects in it


def write(folder: Path, parts: Mapping[str, Any], shared: Sequence[Any] = ()) -> None:
    """Add or replace these parts.

    The `shared` objects are not copied: `read` is given their counterparts.
    """

    def attempt(value: Any) -> _Pickled:
        buffers: list[pickle.PickleBuffer] = []
        on_buffer = _collecting(buffers)
        pickler = (
            pickling.SharingPickler(on_buffer, shared) if shared else pickling.Pickler(on_buffer)
        )
        with _blaming(pickler):
            return _Pickled(pickler.dumps(value), buffers, pickler.seen)

    for name, value in parts.items():
        pickled, uncopied = _with_helpers(functools.partial(attempt, value))
        with _on_disk():
            _write_part(folder, name, pickled, {})
            facts = PartFacts(
                fingerprint.structure(pickled.seen), fingerprint.content(pickled.seen), uncopied
            )
            facts.store(folder, name)


def write_linked(folder: Path, parts: Mapping[str, Any], earlier: Known) -> Known:
    """Add or replace parts that share their objects with each other, and with the `earlier` ones.

    Returns the objects of all.
    """

    def attempt() -> tuple[Known, dict[str, _Pickled]]:
        known, pickled = earlier.copy(), {}
        for name, value in parts.items():
            buffers: list[pickle.PickleBuffer] = []
            pickler = LinkingPickler(_collecting(buffers), known.places(), folder)
            with _blaming(pickler):
                pickled[name] = _Pickled(pickler.dumps(value), buffers, pickler.seen)
            known.parts[name] = pickler.objects
            known.relayed |= pickler.relayed
        return known, pickled

    (known, pickled), _ = _with_helpers(attempt)
    with _on_disk():
        for name, each in pickled.items():
            _write_part(folder, name, each, _reusable(folder))
    return known


@contextlib.contextmanager
def _on_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WorkloadError(
            f"The snapshot could not be written ({error}). Free some space, or set TMPDIR to a"
            " larger disk."
        ) from error


# By its size and its start, each array and its span.
_Reusable = dict[tuple[int, bytes], list[tuple[Span, Any]]]


def _reusable(folder: Path) -> _Reusable:
    found: _Reusable = {}
    for name in (name for name in _DATA_PARTS if (folder / name).exists()):
        with (folder / name).open("rb") as file:
            spans = [
                (name, start, end)
                for _, start, end in _index(file)[1]
                if end - start >= _REUSED_FROM
            ]
        for span, array in zip(spans, _mapped(folder, spans, {}), strict=True):
            found.setdefault((len(array), array[:_INLINE_BELOW].tobytes()), []).append(
                (span, array)
            )
    return found


def _reused(content: memoryview, reusable: _Reusable) -> Span | None:
    """Return where the same bytes are already.

    Each place is given once, or two arrays would share their memory.
    """
    array = np.frombuffer(content, np.uint8)
    alike = reusable.get((len(array), array[:_INLINE_BELOW].tobytes()), [])
    chunks = [slice(start, start + _CHUNK) for start in range(0, len(array), _CHUNK)]
    for place, (_, stored) in enumerate(alike):
        if all(np.array_equal(array[chunk], stored[chunk]) for chunk in chunks):
            return alike.pop(place)[0]
    return None


def _write_part(folder: Path, name: str, pickled: _Pickled, reusable: _Reusable) -> None:
    with replacing(folder / name) as file:
        contents = [buffer.raw() for buffer in pickled.buffers]
        spans = [
            _reused(content, reusable) or (name, *_append(file, content)) for content in contents
        ]
        index = file.tell()
        pickle.dump((pickled.data, spans), file)
        file.write(index.to_bytes(_INDEX_BYTES))


def _append(arrays: BinaryIO, content: memoryview) -> tuple[int, int]:
    arrays.write(bytes(-arrays.tell() % _ALIGNMENT))
    start = arrays.tell()
    return start, start + arrays.write(content)


def _with_helpers(attempt: Callable[[], T]) -> tuple[T, str]:
    """What `attempt` pickles, and why the user's helper modules are not in it, if so.

    Workers then import them.
    """
    try:
        with _by_value(_helper_modules()):
            return attempt(), ""
    except WorkloadError as error:
        uncopied = str(error).partition(". ")[0]
    return attempt(), uncopied


def _collecting(buffers: list[pickle.PickleBuffer]) -> _OnBuffer:
    def stays_inline(buffer: pickle.PickleBuffer) -> bool:
        small = buffer.raw().nbytes < _INLINE_BELOW
        if not small:
            buffers.append(buffer)
        return small

    return stays_inline


@contextlib.contextmanager
def _blaming(pickler: pickling.Pickler) -> Iterator[None]:
    try:
        yield
    except WorkloadError:
        raise
    except Exception as error:
        raise versions.as_lacking(error) or blame.unsendable(pickler.seen, error) from error


def _helper_modules() -> list[types.ModuleType]:
    """The user's own modules: those in the working folder or beside the script."""
    roots = tuple(str(Path(root).resolve()) + os.sep for root in (".", sys.path[0]))
    libraries = tuple({sys.prefix + os.sep, sys.base_prefix + os.sep})
    registered = cloudpickle.list_registry_pickle_by_value()
    return [
        module
        for name, module in list(sys.modules.items())
        if type(module) is types.ModuleType
        and module.__name__ == name
        and name.partition(".")[0] not in {"__main__", "workbench", *registered}
        and (file := vars(module).get("__file__") or "").endswith(".py")
        and file.startswith(roots)
        and not file.startswith(libraries)
        and "site-packages" not in file
    ]


@contextlib.contextmanager
def _by_value(modules: list[types.ModuleType]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def read(folder: Path, name: str, shared: Sequence[Any] = ()) -> Any:
    return read_with_objects(folder, name, shared)[0]


def read_with_objects(
    folder: Path, name: str, shared: Sequence[Any] | Known
) -> tuple[Any, list[Any]]:
    """For a linked part, `shared` holds the objects of the parts before it."""
    with (folder / name).open("rb") as file:
        data, spans = _index(file)
        buffers = _mapped(folder, spans, {name: file})
    return pickling.loads_with_objects(data, buffers, shared)


def _index(file: BinaryIO) -> tuple[bytes, list[Span]]:
    file.seek(-_INDEX_BYTES, os.SEEK_END)
    file.seek(int.from_bytes(file.read()))
    data, spans = pickle.load(file)
    return data, spans


def _mapped(folder: Path, spans: list[Span], opened: Mapping[str, BinaryIO]) -> list[Any]:
    """`opened` has the file that the spans were read from, which another may have replaced by now."""
    mappings = {}
    for name in {name for name, _, _ in spans}:
        with (
            contextlib.nullcontext(opened[name]) if name in opened else (folder / name).open("rb")
        ) as file:
            mappings[name] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    for name, start, end in spans if sys.platform == "linux" else ():
        # Load the pages ahead, as the user's arrays are loaded: else page faults slow the steps and
        # memory creeps up.
        first = start - start % mmap.PAGESIZE
        with contextlib.suppress(OSError):
            mappings[name].madvise(_MADV_POPULATE_READ, first, end - first)
    return [
        np.frombuffer(mappings[name], np.uint8, end - start, start) for name, start, end in spans
    ]
