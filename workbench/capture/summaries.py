"""The user's `tf.summary` writers. A burst's copy writes to a scratch folder, and a real training's for real.

A writer does not know its folder. Where a worker saw it being made, its copy writes to that folder.
Else the copy writes into the snapshot, and a `Relay` passes each event on to the user's own writer.
"""

import contextlib
import contextvars
import functools
import shutil
import struct
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tensorflow as tf

from workbench.capture.building import file_folder
from workbench.compat import tensorflow_private

_SECONDS = 1.0  # between two looks of a relay
_HEADER, _CHECKSUM = 12, 4  # bytes before and behind each record of an event file

_options: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
_is_real = contextvars.ContextVar("is_real", default=False)


@functools.cache
def watch_writers() -> None:
    """Note the folder of each writer that is made from now on.

    It patches TensorFlow, so it is only for workers.
    """

    def note(writer: Any, options: dict[str, Any]) -> None:
        folder = options["logdir"]
        _options[writer] = options | {
            "logdir": folder if "://" in folder else str(Path(folder).absolute())
        }

    tensorflow_private.watch_summary_writers(note)


def options_of(writer: Any) -> dict[str, Any] | None:
    """Return the arguments of `create_file_writer` that made it, if they are known."""
    return _options.get(writer)


def relayed_options(folder: Path) -> dict[str, Any]:
    return {"logdir": str(folder), "flush_millis": round(1000 * _SECONDS)}


@contextlib.contextmanager
def for_real(wanted: bool) -> Iterator[None]:
    """If `wanted`, each writer that is restored in this block writes the user's logs."""
    token = _is_real.set(wanted)
    try:
        yield
    finally:
        _is_real.reset(token)


def is_for_real() -> bool:
    return _is_real.get()


def restored_writer(options: dict[str, Any] | None) -> Any:
    if options and _is_real.get():
        writer = tf.summary.create_file_writer(**options)
    elif file_folder():  # it costs what the user's does
        writer = tf.summary.create_file_writer(tempfile.mkdtemp(dir=file_folder()))
    else:
        writer = tf.summary.create_noop_writer()
    if options:
        _options[writer] = options  # so that a copy of the copy finds the folder too
    return writer


def flush() -> None:
    """A worker ends without freeing its writers, which would flush them."""
    for writer in list(_options):
        writer.flush()


class Relay:
    """Until it is closed, it passes the events that appear in each folder on to that folder's writer."""

    def __init__(self, writers: Mapping[Path, Any]) -> None:
        self._writers, self._closed = dict(writers), threading.Event()
        self._read: dict[Path, int] = {}  # bytes of each file
        self._thread = ThreadPoolExecutor(1, "workbench-summaries")
        self._work = self._thread.submit(self._run)

    def _run(self) -> None:
        # The last condition ends it when Python exits, which waits for this thread.
        while (
            self._writers and not self._closed.wait(_SECONDS) and threading.main_thread().is_alive()
        ):
            self._pass_on()
        self._pass_on()

    def _pass_on(self) -> None:
        for folder, writer in self._writers.items():
            for event in (
                event
                for path in sorted(folder.glob("events.*"))
                for event in self._new_events(path)
            ):
                if not tf.compat.v1.Event.FromString(event).file_version:
                    tensorflow_private.write_event(writer, event)
            writer.flush()

    def _new_events(self, path: Path) -> Iterator[bytes]:
        with path.open("rb") as file:
            file.seek(self._read.get(path, 0))
            while len(header := file.read(_HEADER)) == _HEADER:
                (length,) = struct.unpack_from("<Q", header)
                if len(record := file.read(length + _CHECKSUM)) < length + _CHECKSUM:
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
