"""The user's `tf.summary` writers. Only in a real training do their copies write the user's logs.

A writer does not know its folder. Where a worker saw it being made, its copy writes to that folder.
Else the copy writes into the snapshot, and a `Relay` passes each event on to the user's own writer.
"""

import contextlib
import contextvars
import functools
import shutil
import struct
import threading
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tensorflow as tf

from workbench.capture.building import file_folder, new_scratch_folder
from workbench.compat import tensorflow_private

_SECONDS = 1.0  # between two looks of a relay
_HEADER = 12  # bytes before each record of an event file
_CHECKSUM = 4  # bytes behind it

_options: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
_is_real = contextvars.ContextVar("is_real", default=False)


@functools.cache
def watch_writers() -> None:
    """Note the folder of each writer that is made from now on.

    It patches TensorFlow, so it is only for workers.
    """

    def note(writer: Any, options: dict[str, Any]) -> None:
        if "://" not in options["logdir"]:
            options["logdir"] = str(Path(options["logdir"]).absolute())
        _options[writer] = options

    tensorflow_private.watch_summary_writers(note)


def options_of(writer: Any) -> dict[str, Any] | None:
    """Return the arguments of `create_file_writer` that made it, if they are known."""
    return _options.get(writer)


def relayed_options(folder: Path) -> dict[str, Any]:
    return {"logdir": str(folder), "flush_millis": round(1000 * _SECONDS)}


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: object) -> Iterator[None]:
    """Give a context variable this value within the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def for_real(wanted: bool) -> contextlib.AbstractContextManager[None]:
    """If `wanted`, have each writer that is restored in this block write the user's logs."""
    return setting(_is_real, wanted)


def is_for_real() -> bool:
    return _is_real.get()


def restored_writer(options: dict[str, Any] | None) -> Any:
    if options and _is_real.get():
        writer = tf.summary.create_file_writer(**options)
    elif file_folder():  # it costs what the user's does
        writer = tf.summary.create_file_writer(new_scratch_folder())
    else:
        writer = tf.summary.create_noop_writer()
    if options:
        _options[writer] = options  # so that a copy of the copy finds the folder too
    return writer


def flush() -> None:
    """Flush the writers, since a worker ends without freeing them."""
    for writer in list(_options):
        writer.flush()


class Relay:
    """Passes the events that appear in each folder on to that folder's writer, until closed."""

    def __init__(self, writers: Mapping[Path, Any]) -> None:
        self._writers = dict(writers)
        self._closed = threading.Event()
        self._read: dict[Path, int] = {}  # bytes of each file
        self._thread = ThreadPoolExecutor(1, "workbench-summaries")
        self._work = self._thread.submit(self._run)

    def _run(self) -> None:
        main = threading.main_thread()  # it ends when Python exits, which waits for this thread
        while self._writers and not self._closed.wait(_SECONDS) and main.is_alive():
            self._pass_on()
        self._pass_on()

    def _pass_on(self) -> None:
        for folder, writer in self._writers.items():
            for path in sorted(folder.glob("events.*")):
                for event in self._new_events(path):
                    if not tf.compat.v1.Event.FromString(event).file_version:
                        tensorflow_private.write_event(writer, event)
            writer.flush()

    def _new_events(self, path: Path) -> Iterator[bytes]:
        with path.open("rb") as file:
            file.seek(self._read.get(path, 0))
            while len(header := file.read(_HEADER)) == _HEADER:
                (length,) = struct.unpack_from("<Q", header)
                record = file.read(length + _CHECKSUM)
                if len(record) < length + _CHECKSUM:
                    return  # it is still being written
                self._read[path] = file.tell()
                yield record[:length]

    def close(self) -> list[str]:
        """Pass on the rest. Returns a warning if that failed."""
        self._closed.set()
        self._thread.shutdown()
        for folder in self._writers:
            shutil.rmtree(folder, ignore_errors=True)
        if error := self._work.exception():
            return [
                f"Your tf.summary writer did not get all summaries ({error}). Check that it is"
                " open."
            ]
        return []
