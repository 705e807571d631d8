"""Find what has changed in some holders, and make the same changes in another process."""

import contextlib
import io
import pickle
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from workbench.capture import pickling
from workbench.capture.holders import ATOMS, Absent, Checksum, Foreign, Holder
from workbench.capture.linking import Known, LinkingPickler, Place
from workbench.errors import WorkloadError


@dataclass(frozen=True)
class Change:
    kind: type[Holder]
    place: Place  # of the holder's target
    name: str
    content: bytes  # the slot, and its new value


class Watch:
    """Remembers what the holders hold when it is made, to tell later what has changed."""

    def __init__(self, holders: Iterable[Holder]) -> None:
        self.holders = list(holders)
        self._marks = [holder.mark() for holder in self.holders]

    def changed(self) -> Iterator[tuple[Holder, Any]]:
        """Yield each holder with each of its slots that has changed."""
        return ((holder, slot) for holder, slot, _ in self._differences())

    def _differences(self) -> Iterator[tuple[Holder, Any, Any]]:
        for holder, before in zip(self.holders, self._marks, strict=True):
            now = holder.mark()
            for slot in before | now:
                is_in_both = slot in before and slot in now
                if not (is_in_both and holder.is_same(before[slot], now[slot])):
                    yield holder, slot, before.get(slot, Absent)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Give the holders what they held at first within this block, except for large arrays."""
        with contextlib.ExitStack() as stack:
            for holder, slot, old in list(self._differences()):
                if not isinstance(old, Checksum):
                    stack.callback(holder.set, slot, holder.mark().get(slot, Absent))
                    holder.set(slot, old)
            yield


class _OfOneProcess(Exception):
    """A file, a writer or a thread, which means nothing in another process."""


class _ValuePickler(LinkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, io.IOBase | tf.summary.SummaryWriter | threading.Thread):
            raise _OfOneProcess
        return super().reducer_override(value)


def packed(holder: Holder, slot: Any, places: dict[int, Place]) -> bytes | None:
    """Return the slot and its value for `unpacked`, or None if they are not the user's to keep.

    Raises:
        WorkloadError: If they cannot be sent.
    """
    if isinstance(holder, Foreign):
        raise WorkloadError(
            f"{type(holder.target).__name__} objects cannot be changed from a worker"
        )
    value = holder.get(slot)
    if holder.plain_only and not _is_plain_or_known(value, places):
        return None
    try:
        return _ValuePickler(lambda _: True, places, None).dumps((slot, value))
    except _OfOneProcess:
        return None
    except (TypeError, ValueError, pickle.PicklingError) as error:
        raise WorkloadError(str(error)) from error


def unpacked(content: bytes, known: Known) -> Any:
    """Return the slot and the value that `packed` was given."""
    return pickling.loads(content, [], known)


def _is_plain_or_known(value: Any, places: dict[int, Place]) -> bool:
    if id(value) in places or value is Absent or isinstance(value, (*ATOMS, np.ndarray)):
        return True
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return all(_is_plain_or_known(part, places) for part in parts)
    return isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)


def left_in_the_worker(name: str, reason: object) -> str:
    return (
        f"The training changed `{name}`, but yours stays as it was: {reason}. Keep such results in"
        " a list or a file."
    )


def apply(changes: Iterable[Change], known: Known) -> list[str]:
    """Make the changes to the objects that this process has.

    Returns a warning for each that could not be made.
    """
    problems = []
    for change in changes:
        if change.place[0] not in known.parts:
            continue
        try:
            change.kind(known[change.place]).set(*unpacked(change.content, known))
        except Exception as error:  # noqa: BLE001
            # The user's own code restores its objects, and the other changes must still arrive.
            problems.append(left_in_the_worker(change.name, f"{type(error).__name__}: {error}"))
    return problems
