"""The libraries that write files in native code, where Python's audit hooks do not see it."""

import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from workbench.compat.hooks import Hooks
from workbench.compat.versions import private

_operation = threading.local()  # the one whose path this thread is checking


class Watcher(Protocol):
    """It hears of each change before it is made."""

    def write(self, path: Any) -> None: ...
    def delete(self, path: Any) -> None: ...
    def move(self, source: Any, target: Any) -> None: ...
    def make_folders(self, path: Any) -> None: ...
    def add_files(self, prefix: Any, *endings: str) -> None: ...


def stack() -> list[tuple[str, int]]:
    """Return the running lines, outermost first.

    For converted code and for operations, those of their source.
    """
    frames = private("tensorflow.python.util.tf_stack:extract_stack")()
    lines = [(frame.filename, frame.lineno) for frame in frames]
    return getattr(_operation, "stack", None) or lines


def watch(hooks: Hooks, watcher: Watcher) -> None:
    def opening_hdf5(_self: Any, name: Any, mode: str = "r", *_: Any, **__: Any) -> None:
        if mode != "r":
            watcher.write(name)

    def writes(owner: Any, name: str, position: int, keyword: str = "") -> None:
        """Watch a function that writes to the path at this position, or with this keyword."""

        def check(*args: Any, **kwargs: Any) -> None:
            watcher.write(args[position] if position < len(args) else kwargs.get(keyword))

        hooks.before(owner, name, check)

    def in_tensorflow(tf: Any) -> None:
        native = private("tensorflow.python.lib.io._pywrap_file_io")
        writes(native, "WritableFile", 0)
        writes(native, "CopyFile", 1)
        writes(tf.io.TFRecordWriter, "__init__", 1, "path")
        hooks.before(native, "RenameFile", lambda source, target, _: watcher.move(source, target))
        for name in ("DeleteFile", "DeleteRecursively"):
            hooks.before(native, name, watcher.delete)
        for name in ("CreateDir", "RecursivelyCreateDir"):
            hooks.before(native, name, watcher.make_folders)
        _watch_operations(hooks, watcher, tf)

    hooks.on_import("h5py", lambda h5py: hooks.before(h5py.File, "__init__", opening_hdf5))
    hooks.on_import("cv2", lambda cv2: writes(cv2, "imwrite", 0, "filename"))
    hooks.on_import("pyarrow.parquet", lambda it: writes(it.ParquetWriter, "__init__", 1, "where"))
    hooks.on_import("pyarrow.feather", lambda it: writes(it, "write_feather", 1, "dest"))
    hooks.on_import("sqlite3", lambda sqlite3: _watch_sqlite(hooks, watcher, sqlite3))
    hooks.on_import("tensorflow", in_tensorflow)


def _watch_sqlite(hooks: Hooks, watcher: Watcher, sqlite3: Any) -> None:
    """Count only statements that write: scripts read from a database that is open for writing."""
    reading = {
        getattr(sqlite3, f"SQLITE_{name}")
        for name in ("SELECT", "READ", "FUNCTION", "RECURSIVE", "TRANSACTION", "PRAGMA")
    }

    def watched(connect: Any, /, database: Any, *args: Any, **kwargs: Any) -> Any:
        name = str(database).removeprefix("file:").partition("?")[0]
        if name in {"", ":memory:"}:
            return connect(database, *args, **kwargs)
        path = Path(name).absolute()
        if not path.exists():
            watcher.write(path)

        def authorize(
            action: int, _first: Any, _second: Any, schema: str | None, _trigger: Any
        ) -> int:
            if action not in reading and schema != "temp":
                watcher.write(path)
            return int(sqlite3.SQLITE_OK)

        connection = connect(database, *args, **kwargs)
        connection.set_authorizer(authorize)
        return connection

    for module in (sqlite3, sys.modules["sqlite3.dbapi2"]):
        hooks.around(module, "connect", watched)


def _watch_operations(hooks: Hooks, watcher: Watcher, tf: Any) -> None:
    def around(
        owner: Any, name: str, position: int, keyword: str, check: Callable[[str], None]
    ) -> None:
        def operation(real: Any, /, *args: Any, **kwargs: Any) -> Any:
            def checked(path: Any) -> Any:
                _operation.stack = made_at
                try:
                    check(os.fsdecode(path.item() if isinstance(path, np.ndarray) else path))
                finally:
                    _operation.stack = None
                return path

            made_at = stack()
            given: dict[Any, Any] = dict(enumerate(args)) | kwargs
            key = position if position in given else keyword
            # In a graph, the path is known only when the operation runs.
            if tf.is_tensor(given.get(key)):
                checked_path = tf.numpy_function(checked, [given[key]], tf.string)
                given[key] = tf.ensure_shape(checked_path, [])
            elif given.get(key):
                checked(given[key])
            positional = [given.pop(index) for index in range(len(args))]
            return real(*positional, **given)

        hooks.around(owner, name, operation)

    def cache(prefix: str) -> None:
        watcher.add_files(
            prefix, ".index", ".data-*", "_[0-9]*.lockfile", "_[0-9]*.index*", "_[0-9]*.data-*"
        )

    def checkpoint(prefix: str) -> None:
        watcher.write(f"{prefix}.index")
        watcher.add_files(prefix, ".data-*", "_temp/")

    def summary(folder: str) -> None:
        watcher.add_files(Path(folder, "events.out.tfevents"), f".*.{os.getpid()}.*")

    def saved_dataset(folder: str) -> None:
        watcher.make_folders(folder)
        watcher.write(folder)

    around(tf.io, "write_file", 0, "filename", watcher.write)
    around(tf.raw_ops, "WriteFile", 0, "filename", watcher.write)
    around(tf.data.Dataset, "cache", 1, "filename", cache)
    around(tf.data.Dataset, "save", 1, "path", saved_dataset)
    around(tf.data.Dataset, "snapshot", 1, "path", watcher.make_folders)
    summaries = private("tensorflow.python.ops.gen_summary_ops")
    around(summaries, "create_summary_file_writer", 1, "logdir", summary)
    saver = private("tensorflow.python.checkpoint.checkpoint:TrackableSaver")
    around(saver, "save", 1, "file_prefix", checkpoint)
