"""A snapshot on disk: a file for each part, with its pickle and the arrays that every worker maps without copying."""

import contextlib
import mmap
import os
import pickle
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle
import numpy as np

from workbench.capture import blame, fingerprint, pickling
from workbench.capture.workload import PartFacts, replacing
from workbench.compat import versions
from workbench.errors import WorkloadError

_INDEX_BYTES = 8  # at a file's end; they say where its pickle starts
_ALIGNMENT = 64  # bytes; TensorFlow copies an array that is not aligned to this
_INLINE_BELOW = 4096
_MADV_POPULATE_READ = 22

Span = tuple[int, int]
_Pickled = tuple[bytes, list[pickle.PickleBuffer], list[Any]]  # the pickle, its large arrays, and the objects in it


def write(folder: Path, parts: Mapping[str, Any], shared: Sequence[Any] = ()) -> None:
    """Add or replace these parts. The `shared` objects are not copied: `read` is given their counterparts."""
    try:
        for name, value in parts.items():
            (data, buffers, seen), uncopied = _pickled(value, shared)
            with replacing(folder / name) as file:
                spans = [_append(file, buffer.raw()) for buffer in buffers]
                index = file.tell()
                pickle.dump((data, spans), file)
                file.write(index.to_bytes(_INDEX_BYTES))
            PartFacts(fingerprint.structure(seen), fingerprint.content(seen), uncopied).store(folder, name)
    except OSError as error:
        raise WorkloadError(
            f"The snapshot could not be written ({error}). Free some space, or set TMPDIR to a larger disk."
        ) from error


def _append(arrays: BinaryIO, content: memoryview) -> Span:
    arrays.write(bytes(-arrays.tell() % _ALIGNMENT))
    start = arrays.tell()
    return start, start + arrays.write(content)


def _pickled(value: Any, shared: Sequence[Any]) -> tuple[_Pickled, str]:
    """The pickle, and why the user's helper modules are not in it, if they are not. Workers then import them."""
    try:
        with _by_value(_helper_modules()):
            return _attempt(value, shared), ""
    except WorkloadError as error:
        uncopied = str(error).partition(". ")[0]
    return _attempt(value, shared), uncopied


def _attempt(value: Any, shared: Sequence[Any]) -> _Pickled:
    buffers: list[pickle.PickleBuffer] = []

    def stays_inline(buffer: pickle.PickleBuffer) -> bool:
        small = buffer.raw().nbytes < _INLINE_BELOW
        if not small:
            buffers.append(buffer)
        return small

    pickler = pickling.SharingPickler(stays_inline, shared) if shared else pickling.Pickler(stays_inline)
    try:
        return pickler.dumps(value), buffers, pickler.seen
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
    with (folder / name).open("rb") as file:
        file.seek(-_INDEX_BYTES, os.SEEK_END)
        file.seek(int.from_bytes(file.read()))
        data, spans = pickle.load(file)
        buffers = _mapped(file, spans) if spans else []
    return pickling.loads(data, buffers, shared)


def _mapped(file: BinaryIO, spans: list[Span]) -> list[Any]:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        # Load the pages ahead, as the user's arrays are loaded: else page faults slow the steps and memory creeps up.
        with contextlib.suppress(OSError):
            mapping.madvise(_MADV_POPULATE_READ, 0, spans[-1][1])
    return [np.frombuffer(mapping, np.uint8, end - start, start) for start, end in spans]
