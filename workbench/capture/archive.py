"""A snapshot on disk: a pickle for each part, and one file of arrays that every worker maps without copying."""

import contextlib
import mmap
import os
import pickle
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal

import cloudpickle
import numpy as np

from workbench.capture import blame, pickling
from workbench.compat import versions
from workbench.errors import WorkloadError

_ARRAYS = "arrays"
_ALIGNMENT = 64  # bytes; TensorFlow copies an array that is not aligned to this
_INLINE_BELOW = 4096
_MADV_POPULATE_READ = 22

Span = tuple[int, int]


def _create(path: Path, mode: Literal["ab", "wb"]) -> BinaryIO:
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))


def write(folder: Path, parts: Mapping[str, Any], shared: Sequence[Any] = ()) -> None:
    """Add these parts to the snapshot. The `shared` objects are not copied: `read` is given their counterparts."""
    try:
        with _create(folder / _ARRAYS, "ab") as arrays:
            for name, value in parts.items():
                data, buffers = _pickled(value, shared)
                spans = [_append(arrays, buffer.raw()) for buffer in buffers]
                arrays.flush()
                with _create(folder / f"{name}.part", "wb") as file:
                    pickle.dump((data, spans), file)
                (folder / f"{name}.part").replace(folder / name)
    except OSError as error:
        raise WorkloadError(
            f"The snapshot could not be written ({error}). Free some space, or set TMPDIR to a larger disk."
        ) from error


def _append(arrays: BinaryIO, content: memoryview) -> Span:
    arrays.write(bytes(-arrays.tell() % _ALIGNMENT))
    start = arrays.tell()
    return start, start + arrays.write(content)


def _pickled(value: Any, shared: Sequence[Any]) -> tuple[bytes, list[pickle.PickleBuffer]]:
    # Copy the user's helper modules into the snapshot. If that fails (on a connection, say), workers import them.
    with contextlib.suppress(WorkloadError), _by_value(_helper_modules()):
        return _attempt(value, shared)
    return _attempt(value, shared)


def _attempt(value: Any, shared: Sequence[Any]) -> tuple[bytes, list[pickle.PickleBuffer]]:
    buffers: list[pickle.PickleBuffer] = []

    def stays_inline(buffer: pickle.PickleBuffer) -> bool:
        small = buffer.raw().nbytes < _INLINE_BELOW
        if not small:
            buffers.append(buffer)
        return small

    pickler = pickling.SharingPickler(stays_inline, shared) if shared else pickling.Pickler(stays_inline)
    try:
        return pickler.dumps(value), buffers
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
    data, spans = pickle.loads((folder / name).read_bytes())
    return pickling.loads(data, _mapped(folder / _ARRAYS, spans) if spans else [], shared)


def _mapped(path: Path, spans: list[Span]) -> list[Any]:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        # Load the pages ahead, as the user's arrays are loaded: else page faults slow the steps and memory creeps up.
        start = spans[0][0] // mmap.PAGESIZE * mmap.PAGESIZE
        with contextlib.suppress(OSError):
            mapping.madvise(_MADV_POPULATE_READ, start, spans[-1][1] - start)
    return [np.frombuffer(mapping, np.uint8, end - start, start) for start, end in spans]
