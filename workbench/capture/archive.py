"""A snapshot on disk: a file for each part, with its pickle and its large arrays.

Every worker maps the arrays without copying them.
"""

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
_INLINE_BELOW = 4096  # bytes
_REUSED_FROM = 1_000_000  # bytes
_CHUNK = 16_000_000  # bytes that are compared at once
_MADV_POPULATE_READ = 22
# Linked parts use the arrays of these parts, and so are written anew whenever these are.
_DATA_PARTS = ("data", "validation")

Span = tuple[str, int, int]  # the part whose file holds an array, and where in it
Arrays = dict[Span, Any]
T = TypeVar("T")


class _Pickled(NamedTuple):
    data: bytes
    buffers: list[memoryview]  # its large arrays
    pickler: Any


def write(folder: Path, parts: Mapping[str, Any], shared: Sequence[Any] = ()) -> None:
    """Add or replace these parts.

    The `shared` objects are not copied: `read` is given their counterparts.
    """
    pickler = (pickling.SharingPickler, shared) if shared else (pickling.Pickler,)
    for name, value in parts.items():
        pickled, uncopied = _with_helpers(functools.partial(_pickle, value, *pickler))
        seen = pickled.pickler.seen
        facts = PartFacts(fingerprint.structure(seen), fingerprint.content(seen), uncopied)
        with _on_disk():
            _write_part(folder, name, pickled, {})
            facts.store(folder, name)


def write_linked(folder: Path, parts: Mapping[str, Any], earlier: Known) -> Known:
    """Add or replace parts that share their objects with each other, and with the `earlier` ones.

    Returns the objects of all.
    """
    pickled = {}

    def attempt() -> Known:
        known = earlier.copy()
        for name, value in parts.items():
            pickled[name] = _pickle(value, LinkingPickler, known.places(), folder)
            known.parts[name] = pickled[name].pickler.objects
            known.relayed |= pickled[name].pickler.relayed
        return known

    known, _ = _with_helpers(attempt)
    with _on_disk():
        for name, each in pickled.items():
            _write_part(folder, name, each, _large_data_arrays(folder))
    return known


def _pickle(value: Any, pickler_class: Any, *options: Any) -> _Pickled:
    buffers = []

    def stays_inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _INLINE_BELOW:
            return True
        buffers.append(buffer.raw())
        return False

    pickler = pickler_class(stays_inline, *options)
    try:
        return _Pickled(pickler.dumps(value), buffers, pickler)
    except WorkloadError:
        raise
    except Exception as error:
        raise versions.as_lacking(error) or blame.unsendable(pickler.seen, error) from error


def _with_helpers(attempt: Callable[[], T]) -> tuple[T, str]:
    """Return what `attempt` pickles, and why the user's helper modules are not in it, if so.

    Workers then import them.
    """
    try:
        with contextlib.ExitStack() as stack:
            for module in _helper_modules():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            return attempt(), ""
    except WorkloadError as error:
        uncopied = str(error).partition(". ")[0]
    return attempt(), uncopied


def _helper_modules() -> Iterator[types.ModuleType]:
    """Yield the user's own modules: those in the working folder or beside the script."""
    roots = tuple(f"{Path(root).resolve()}{os.sep}" for root in (".", sys.path[0]))
    libraries = (sys.prefix + os.sep, sys.base_prefix + os.sep)
    excluded = {"__main__", "workbench", *cloudpickle.list_registry_pickle_by_value()}
    for name, module in list(sys.modules.items()):
        is_plain = type(module) is types.ModuleType and module.__name__ == name
        if is_plain and name.partition(".")[0] not in excluded:
            file = vars(module).get("__file__") or ""
            is_installed = file.startswith(libraries) or "site-packages" in file
            if file.endswith(".py") and file.startswith(roots) and not is_installed:
                yield module


@contextlib.contextmanager
def _on_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WorkloadError(
            f"The snapshot could not be written ({error}). Free some space, or set TMPDIR to a"
            " larger disk."
        ) from error


def _write_part(folder: Path, name: str, pickled: _Pickled, reusable: Arrays) -> None:
    with replacing(folder / name) as file:
        spans = [_reuse(each, reusable) or _append(file, name, each) for each in pickled.buffers]
        index = file.tell()
        pickle.dump((pickled.data, spans), file)
        file.write(index.to_bytes(_INDEX_BYTES))


def _append(file: BinaryIO, name: str, content: memoryview) -> Span:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    start = file.tell()
    return name, start, start + file.write(content)


def _large_data_arrays(folder: Path) -> Arrays:
    return {
        span: array
        for name in _DATA_PARTS
        if (folder / name).exists()
        for span, array in _read_part(folder, name)[1].items()
        if len(array) >= _REUSED_FROM
    }


def _reuse(content: memoryview, reusable: Arrays) -> Span | None:
    """Return where the same bytes are already.

    Each place is given once, or two arrays would share their memory.
    """
    chunks = [slice(start, start + _CHUNK) for start in range(0, len(content), _CHUNK)]
    for span, stored in reusable.items():
        is_as_long = len(stored) == len(content)
        if is_as_long and all(np.array_equal(content[chunk], stored[chunk]) for chunk in chunks):
            del reusable[span]
            return span
    return None


def read(folder: Path, name: str, shared: Sequence[Any] = ()) -> Any:
    return read_with_objects(folder, name, shared)[0]


def read_with_objects(
    folder: Path, name: str, shared: Sequence[Any] | Known
) -> tuple[Any, list[Any]]:
    """Restore a part. For a linked one, `shared` holds the objects of the parts before it."""
    data, arrays = _read_part(folder, name)
    return pickling.loads_with_objects(data, arrays.values(), shared)


def _read_part(folder: Path, name: str) -> tuple[bytes, Arrays]:
    """Return a part's pickle, and its arrays in their order."""
    with (folder / name).open("rb") as file:
        file.seek(-_INDEX_BYTES, os.SEEK_END)
        file.seek(int.from_bytes(file.read()))
        data, spans = pickle.load(file)
        mappings = {name: _map(file)}  # while it is open, since another file may replace it
    arrays = {}
    for part, start, end in spans:
        if part not in mappings:
            with (folder / part).open("rb") as file:
                mappings[part] = _map(file)
        if sys.platform == "linux":
            # Load the pages ahead, as the user's arrays are loaded. Otherwise page faults slow the
            # steps, and memory creeps up.
            first = start - start % mmap.PAGESIZE
            with contextlib.suppress(OSError):
                mappings[part].madvise(_MADV_POPULATE_READ, first, end - first)
        arrays[part, start, end] = np.frombuffer(mappings[part], np.uint8, end - start, start)
    return data, arrays


def _map(file: BinaryIO) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
